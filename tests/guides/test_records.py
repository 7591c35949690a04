"""A program that follows docs/reference/records.md passes review, and one that departs from it does not."""

import ast
import csv
import json
import re
import runpy
import sys
from pathlib import Path

import pytest

from tests.guides import pages, separate_stack
from tests.guides.pages import DOCS

PAGE = DOCS / "reference/records.md"
LIBRARIES = {"numpy", "safetensors", "tokenizers", "torch", "transformers", "yaml"}
LESS_WORK = {
    "division": "open",
    "seed": 1,
    "max_steps": 2,
    "prompts_per_step": 4,
    "rollout.max_new_tokens": 40,
    "data.eval_limit": 8,
    "data.eval_sha256": None,
    "eval.target": None,
}


@pytest.fixture
def write_run(workplace, few_puzzles, cli, monkeypatch):
    """Get the config, the model and the problems as the page says, and give them to the separate program."""

    def write(benchmark, changes, runs=None):
        data = {f"data.{key}": value for key, value in few_puzzles.items()} if benchmark == "puzzle" else {}
        values = LESS_WORK | data | changes
        settings = [f"{key}={'null' if value is None else value}" for key, value in values.items()]
        pages.save_files(PAGE, workplace)
        (command,) = [command for command in pages.commands(PAGE) if command.words[0] == "python"]
        _, script, _, *own_settings = command.words
        monkeypatch.setattr(sys, "argv", [script, benchmark, *own_settings, *settings])
        runpy.run_path(script)
        _, out, _ = cli("prepare", benchmark, *settings)
        folders = dict(re.findall(r"^(Model|Data): (.*)", out, re.MULTILINE))
        separate_stack.main("config.yaml", folders["Model"], folders["Data"], "written", runs)
        return workplace / "written"

    return write


def test_the_program_imports_nothing_of_ours():
    source = Path(separate_stack.__file__).read_text()
    imported = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            imported |= {alias.name.partition(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0
            imported.add(node.module.partition(".")[0])
    assert imported - sys.stdlib_module_names == LIBRARIES
    assert not re.search(r"importlib|__import__|subprocess|runpy|\b(exec|eval)\(", source)


def test_the_program_has_the_pages_names_for_keys():
    table = PAGE.read_text().partition("| Key | Event |")[2].partition("\n\n")[0]
    assert dict(re.findall(r"`(\S+)` \| `(\S+)`", table)) == separate_stack.MLPERF_NAMES


@pytest.mark.slow
@pytest.mark.parametrize(
    ("benchmark", "changes"),
    [("puzzle", {"max_steps": 3, "rollout.segments": 2, "rollout.max_lag": 1}), ("guess", {})],
    ids=["segments", "episodes"],
)
def test_its_run_passes_check_audit_and_replay(write_run, quick_cli, benchmark, changes):
    run = write_run(benchmark, changes)
    for command in ("check", "audit"):
        status, out, _ = quick_cli(command, run)
        assert status == 0, out
    status, out, _ = quick_cli("replay", run, "--json")
    assert status == 0, out
    verdict = json.loads(out[out.index("{") :])  # the rank's progress comes first, since it is this process
    assert (verdict["confirmed"], verdict["evidence"]) == (True, "seeds")
    assert names_in(run) - set(pages.code_spans(PAGE)) == set()


@pytest.mark.slow
def test_its_submission_is_packaged_and_ranked(write_run, workplace, quick_cli):
    changes = {"max_steps": 1, "data.eval_limit": 24, "eval.target": 0.01, "submission.org": "Acme"}
    submission = write_run("puzzle", changes, runs=3)
    status, out, _ = quick_cli("package", submission, "--weights", "-o", "acme.tar.gz")
    assert status == 0, out
    status, out, _ = quick_cli("review", "acme.tar.gz", "--replay", "-o", "site")
    assert status == 0, out
    with (workplace / "site/results.csv").open(encoding="utf-8-sig") as file:
        assert [(row["review"], row["rank"]) for row in csv.DictReader(file)] == [("passed", "1")]


def unshuffled(problems, seed, step, per_step):
    return problems[(step - 1) * per_step : step * per_step]


def unnormalized(rewards):
    return [reward - sum(rewards) / len(rewards) for reward in rewards]


DEPARTURES = {
    "order": ("problems_of_step", unshuffled),
    "weights": ("weight_version", lambda config, step, segment: 0),
    "grading": ("verdict_of", lambda completion: "wrong" if completion.finished else "cut_off"),
    "selection": ("select", lambda rewards, size, bounds: list(range(size))),
    "advantage": ("advantages_of", unnormalized),
    "metrics": ("PERCENTILES", separate_stack.PERCENTILES | {"length_median": 100}),
}


@pytest.mark.slow
@pytest.mark.parametrize("rule", DEPARTURES)
def test_a_departure_from_the_page_fails_the_audit(write_run, cli, monkeypatch, rule):
    monkeypatch.setattr(separate_stack, *DEPARTURES[rule])
    status, out, _ = cli("audit", write_run("puzzle", {}))
    assert status == 1
    assert f"[{rule}]" in out


def names_in(run):
    """Return the names of a run's events, metrics and fields, without its config's keys."""
    events = [json.loads(line.partition(" ")[2]) for line in (run / "result.txt").read_text().splitlines()]
    names = {event["key"] for event in events if "." not in event["key"]}
    names.update(*(event["metadata"] for event in events))
    for path in run.rglob("*.jsonl"):
        names.update(*map(json.loads, path.read_text().splitlines()))
    return names
