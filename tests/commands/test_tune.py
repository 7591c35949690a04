import re
import time

import hypothesis
import pytest
from hypothesis import strategies as st

from reasoning_grpo.config import changed, closed_division_violations, load_config
from reasoning_grpo.config.schema import SystemConfig
from reasoning_grpo.rollout.transformers.engine import TransformersEngine
from reasoning_grpo.tools.bench.choices import (
    LAG,
    SEGMENTS,
    default_choices,
    schedule_choices,
    split_choices,
    with_legal_schedule,
)
from reasoning_grpo.tools.bench.search import Trials
from reasoning_grpo.training.fsdp.trainer import FsdpTrainer
from tests.processes import ROOT, command

FAULTY = "tests.rollout.faulty_engines"


class Slow(TransformersEngine):
    """It takes several times as long as a whole step otherwise does, except while it warms up."""

    synced = False

    def load_weights(self, weights):
        self.synced = True
        super().load_weights(weights)

    def generate(self, requests):
        time.sleep(0.5 if self.synced else 0)
        return super().generate(requests)


class LeavingWorkOut(FsdpTrainer):
    """It skips the first sample of each micro-batch, unless micro-batches hold only one."""

    def forward_backward(self, micro_batches, loss_tokens):
        for batch in micro_batches:
            if len(batch.samples) > 1:
                batch.advantages[: len(batch.samples[0].completion.token_ids)] = 0
        return super().forward_backward(micro_batches, loss_tokens)


@pytest.mark.slow
def test_the_fastest_is_written_and_a_refusal_is_a_row(quick_cli, benchmark_file, tmp_path):
    output = tmp_path / "best.yaml"
    slow = tmp_path / "slow.yaml"
    slow.write_text(f"system:\n  engine: {__name__}:Slow\n")
    tried = [f"system.engine={FAULTY}:Failing,transformers", "system.rollout_ranks=0,5"]
    status, out, err = quick_cli("tune", benchmark_file, f"system={slow}", *tried, "--steps=1", "-o", output)
    assert status == 0, err
    _, header, first, second, *rest = out[out.index("Step time (s)") :].splitlines()
    assert header.split()[1:4] == ["step", "generation", "verification"]
    assert first.startswith("* 1")
    assert first.endswith("  system.engine=transformers")
    assert second.endswith("as given")
    assert "Failing: The vendor's own words." in rest[0]
    assert "leaves no trainer" in rest[1]
    assert load_config("tiny", [f"system={output}"]).system.engine == "transformers"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["best.yaml", "slow.yaml"]


@pytest.mark.slow
@pytest.mark.usefixtures("warm_start")
def test_real_ranks_that_run_out_of_memory_are_a_row(benchmark_file, tmp_path):
    settings = [f"system.engine={FAULTY}:Oversized", "system.rollout_ranks=0,5", "--steps=1"]
    process = command("tune", benchmark_file, *settings, "-o", tmp_path / "best.yaml", cwd=ROOT)
    assert (process.returncode, "as given: Rank 0 ran out of memory" in process.stdout) == (1, True), process.stderr


def test_starting_settings_that_fail_are_replaced(quick_cli, benchmark_file, tmp_path):
    (tmp_path / "start.yaml").write_text(f"system:\n  engine: {FAULTY}:Failing\n")
    settings = [f"system={tmp_path / 'start.yaml'}", f"system.engine={FAULTY}:Failing,transformers", "--steps=1"]
    status, out, err = quick_cli("tune", benchmark_file, *settings, "-o", tmp_path / "best.yaml")
    assert (status, "as given: The vendor's own words." in out) == (0, True), err
    # One sample at a time stands in for the settings that did not run, and rounds in another way.
    assert 0 < float(re.search(r"differs from the default's by (\S+)", out)[1]) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("cheats", [False, True])
def test_a_winner_must_keep_the_gradient(quick_cli, benchmark_file, tmp_path, monkeypatch, cheats):
    monkeypatch.setattr("reasoning_grpo.tools.bench.search.is_faster", lambda *_: True)
    (tmp_path / "start.yaml").write_text("system:\n  micro_batch_tokens: 1\n")
    settings = [f"system={tmp_path / 'start.yaml'}", "system.micro_batch_tokens=1,999", "--steps=1"]
    if cheats:
        settings.append(f"system.trainer={__name__}:LeavingWorkOut")
    status, out, _ = quick_cli("tune", benchmark_file, *settings, "-o", tmp_path / "best.yaml")
    assert (status, "more than rounding explains" in out) == (cheats, cheats), out
    assert (tmp_path / "best.yaml").exists() != cheats
    difference = float(re.search(r"differs from the default's by (\S+)", out)[1])
    assert 0.1 < difference < 1 if cheats else 0 < difference < 1e-5  # other micro-batches round in another way


def test_a_search_whose_time_ran_out_is_incomplete(quick_cli, benchmark_file, tmp_path, monkeypatch):
    run = Trials.run
    monkeypatch.setattr(Trials, "run", lambda trials, changes, left: run(trials, changes, 0 if changes else left))
    settings = ["system.micro_batch_tokens=50,999", "--steps=1"]
    status, out, _ = quick_cli("tune", benchmark_file, *settings, "-o", tmp_path / "best.yaml")
    assert (status, "incomplete" in out, "No change beats" in out, list(tmp_path.iterdir())) == (1, True, False, [])


def test_the_time_budget_ends_a_trial(quick_cli, benchmark_file, tmp_path):
    settings = [f"system.engine={__name__}:Slow", "--steps=1000", "--minutes=0.01"]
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


@pytest.mark.parametrize(
    "choices",
    [
        "system.engine_options.api_key=env:KEY,swordfish-1234",
        "system.engine_options.url=http://127.0.0.1,http://user:swordfish-1234@127.0.0.1",
        "system.micro_batch_tokens=64,http://user:swordfish-1234@127.0.0.1",
    ],
)
def test_a_secret_among_the_choices_is_refused_unseen(cli, choices):
    status, out, err = cli("tune", choices)
    assert (status, "seems to hold a secret" in err, "swordfish" in out + err) == (2, True, False), err
    assert split_choices(["system.engine_options.api_key=env:A,env:B"])[1]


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


@pytest.mark.slow
def test_segments_are_tried_with_the_lag_that_they_need(quick_cli, benchmark_file, tmp_path, monkeypatch):
    monkeypatch.setattr("reasoning_grpo.tools.bench.search.is_faster", lambda *_: True)
    settings = ["selection.min_candidates=null", "rollout.segments=1,3", "--steps=1"]
    status, out, err = quick_cli("tune", benchmark_file, *settings, "-o", tmp_path / "best.yaml")
    assert (status, "speed, not convergence" in out) == (0, True), out + err
    rollout = load_config("tiny", [f"system={tmp_path / 'best.yaml'}"]).rollout
    assert (rollout.segments, rollout.max_lag) == (3, 2)


@hypothesis.given(st.lists(st.tuples(st.sampled_from([LAG, SEGMENTS]), st.integers(1, 15)), max_size=4))
@hypothesis.settings(max_examples=20)
def test_every_tried_schedule_is_legal_in_the_closed_division(tries):
    config, changes = load_config("deepscaler"), {}
    assert SEGMENTS in schedule_choices(config)
    for key, value in tries:
        changes = with_legal_schedule(config, changes | {key: value}, key)
        assert (changes[key], closed_division_violations(changed(config, changes))) == (value, {})
