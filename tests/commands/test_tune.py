import re

import pytest

from reasoning_grpo.config import load_config
from reasoning_grpo.config.schema import SystemConfig
from reasoning_grpo.tools.bench.choices import default_choices, split_choices
from reasoning_grpo.training import batching
from tests.processes import ROOT, command

FAULTY = "tests.rollout.faulty_engines"


def test_the_fastest_is_written_and_a_refusal_is_a_row(quick_cli, benchmark_file, tmp_path):
    output = tmp_path / "best.yaml"
    slow = tmp_path / "slow.yaml"
    slow.write_text(f"system:\n  engine: {FAULTY}:Slow\n")
    tried = [f"system.engine={FAULTY}:Failing,transformers", "system.rollout_ranks=0,5"]
    status, out, err = quick_cli("tune", benchmark_file, f"system={slow}", *tried, "--steps=1", "-o", output)
    assert status == 0, err
    _, header, first, second, *rest = out[out.index("Seconds a step") :].splitlines()
    assert header.split()[1:4] == ["step", "generation", "verification"]
    assert first.startswith("* 1")
    assert first.endswith("  system.engine=transformers")
    assert second.endswith("as given")
    assert "Failing: The vendor's own words." in rest[0]
    assert "leaves no trainer" in rest[1]
    assert load_config("tiny", [f"system={output}"]).system.engine == "transformers"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["best.yaml", "slow.yaml"]


def test_real_ranks_that_run_out_of_memory_are_a_row(benchmark_file, tmp_path):
    (tmp_path / "start.yaml").write_text(f"system:\n  engine: {FAULTY}:Oversized\n")
    settings = [f"system={tmp_path / 'start.yaml'}", f"system.engine={FAULTY}:Oversized,transformers", "--steps=1"]
    process = command("tune", benchmark_file, *settings, "-o", tmp_path / "best.yaml", cwd=ROOT)
    assert (process.returncode, "as given: Rank 0 ran out of memory" in process.stdout) == (0, True), process.stderr
    # One sample at a time stands in for the settings that did not run, and rounds in another way.
    assert 0 < float(re.search(r"differs from the default's by (\S+)", process.stdout)[1]) < 1e-5


@pytest.mark.parametrize("cheats", [False, True])
def test_a_winner_must_keep_the_gradient(quick_cli, benchmark_file, tmp_path, monkeypatch, cheats):
    plan = batching.plan_micro_batches

    def leave_work_out(groups, ranks, budget):
        return plan(groups[1:] or groups if cheats and budget > 1 else groups, ranks, budget)

    monkeypatch.setattr(batching, "plan_micro_batches", leave_work_out)
    monkeypatch.setattr("reasoning_grpo.tools.bench.search.is_faster", lambda *_: True)
    (tmp_path / "start.yaml").write_text("system:\n  micro_batch_tokens: 1\n")
    settings = [f"system={tmp_path / 'start.yaml'}", "system.micro_batch_tokens=1,999", "--steps=1"]
    status, out, _ = quick_cli("tune", benchmark_file, *settings, "-o", tmp_path / "best.yaml")
    assert (status, "more than rounding explains" in out) == (cheats, cheats), out
    assert (tmp_path / "best.yaml").exists() != cheats
    difference = float(re.search(r"differs from the default's by (\S+)", out)[1])
    assert 0.1 < difference < 1 if cheats else 0 < difference < 1e-5  # other micro-batches round in another way


def test_the_time_budget_ends_a_trial(quick_cli, benchmark_file, tmp_path):
    settings = [f"system.engine={FAULTY}:Slow", "--steps=1000", "--minutes=0.02"]
    status, out, _ = quick_cli("tune", benchmark_file, *settings, "-o", tmp_path / "best.yaml")
    assert (status, "as given: The time budget ran out" in out, "No trial finished" in out) == (1, True, True)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("optimizer.learning_rate=1e-5,2e-5", "cannot be tuned"),
        ("system.micro_batch_tokens=64,many", "valid integer"),
        ("system.compil=true,false", "Did you mean system.compile"),
        ("--output=README.md", "already exists"),
        ("system=64x8xh100", "runs on one node"),
    ],
)
def test_bad_input(cli, monkeypatch, argument, message):
    monkeypatch.chdir(ROOT)
    status, _, err = cli("tune", argument)
    assert (status, message in err) == (2, True), err


def test_lists_are_told_from_settings():
    given = [
        "system.compile=false,true",
        "system.micro_batch_tokens=[1, null]",
        "selection.bounds=[0,1]",
        "prompt.template=a,b",
    ]
    assert split_choices(given) == (
        given[2:],
        {"system.compile": [False, True], "system.micro_batch_tokens": [1, None]},
    )
    assert split_choices(["system.engine_options.block_size=16,32"])[1] == {
        "system.engine_options.block_size": [16, 32]
    }
    choices = default_choices(SystemConfig(ranks=8), on_cpu=False)
    assert (choices["system.rollout_ranks"], choices["system.engine_tensor_parallel"]) == ([0, 4, 2], [2])
