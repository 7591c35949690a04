"""Follow each guide: save its files, and run its commands in order, on less work than it asks for."""

import csv
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.guides import pages
from tests.guides.pages import DOCS

pytestmark = pytest.mark.slow
# A command with one of these needs a GPU, a download or another machine. test_pages.py parses it.
NEEDS_MORE = ("h100", "gsm8k", "install.sh", "docker", "kubectl", "mounts=")
LESS_WORK = {"prompts_per_step": 2, "max_steps": 2, "rollout.max_new_tokens": 40, "data.eval_limit": 8}


@pytest.fixture
def follow(workplace, quick_cli):
    def follow(guide, shorten, leave_out=()):
        pages.save_files(DOCS / guide, workplace)
        for command in pages.commands(DOCS / guide):
            if any(part in command.line for part in (*NEEDS_MORE, *leave_out)):
                continue
            line = shorten(command)
            if command.arguments is None:
                path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
                subprocess.run(line, shell=True, check=True, env=os.environ | {"PATH": path})
            else:
                status, out, error = quick_cli(*shlex.split(line))
                assert status == command.status, f"{command.line}\n{out}\n{error}"

    return follow


def on_benchmark(name):
    """Put another benchmark in the place of `puzzle`, in paths too."""

    def shorten(command):
        line = command.line if command.arguments is None else shlex.join(command.arguments)
        return line.replace("puzzle", name)

    return shorten


def with_less_work(command):
    if command.arguments is None:
        return command.line
    name, *arguments = command.arguments
    if name in ("run", "bench"):
        arguments = [argument for argument in arguments if argument.partition("=")[0] not in LESS_WORK]
        arguments += [f"{key}={value}" for key, value in LESS_WORK.items()]
    if "--runs" in arguments:
        arguments[arguments.index("--runs") + 1] = "2"
    return shlex.join([name, *arguments])


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_running_leads_to_an_exported_model(follow, short_benchmark, workplace):
    follow("running.md", on_benchmark(short_benchmark))
    first, again = (workplace / run / "rollout_tokens/step_000001.safetensors" for run in ("first", "again"))
    assert first.read_bytes() == again.read_bytes()
    assert (workplace / "my-model/config.json").exists()


def test_submitting_and_reviewing_lead_to_a_ranked_result(follow, short_benchmark, workplace):
    # The round replays the same package, and the test of porting runs `doctor`.
    follow("submitting.md", on_benchmark(short_benchmark), leave_out=("doctor", "--replay"))
    # A rerun installs the package's libraries.
    follow("reviewing.md", on_benchmark(short_benchmark), leave_out=("theirs.tar.gz", "/run_and_time.sh", ".rerun"))

    assert os.access(workplace / "Example/benchmarks/short/implementations/laptop/run_and_time.sh", os.X_OK)
    with (workplace / "site/results.csv").open(encoding="utf-8-sig") as file:
        results = [(row["review"], row["rank"]) for row in csv.DictReader(file)]
    assert results == [("passed", "1"), ("failed", "")]


def test_porting_leads_to_a_confirmed_trainer_and_engine(follow, workplace):
    # test_records.py has a separate program's run. `tune` starts a job per trial.
    follow("porting.md", with_less_work, leave_out=("my_run", "tune"))
    assert "my_engine:MyEngine" in (workplace / "trial/result.txt").read_text()
    assert (workplace / "speed.csv").exists()


def test_research_leads_to_a_custom_reward_environment_and_objective(follow, workplace):
    follow("research.md", with_less_work, leave_out=("export real",))

    def rewards(run):
        files = (workplace / run / "rollouts").iterdir()
        return {reward for file in files for row in rows(file) for reward in row["rewards"]}

    assert rewards("baseline") == {0, 1}
    assert rewards("brief") - {0, 1} and rewards("game") - {0, 1}
    for step in rows(workplace / "game/metrics.jsonl"):
        assert step["turns"] > 1 and step["environment_errors"] == 0
    assert (workplace / "comparison.html").exists()


@pytest.mark.parametrize("page", [DOCS / "research.md", DOCS / "reference/grading.md"], ids=pages.name_of)
def test_grade_prints_what_the_page_shows(page, workplace, cli):
    pages.save_files(page, workplace)
    (command,) = [command for command in pages.commands(page) if command.words[:2] == ["reasoning-grpo", "grade"]]
    status, out, error = cli(*command.arguments)
    assert (status, out + error) == (0, command.output)
