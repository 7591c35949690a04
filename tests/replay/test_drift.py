"""Long runs: a failure is undecided only if the reviewer's own two replays drift apart. A checkpoint starts afresh."""

import json
import pickle
import shutil

import pytest

from reasoning_grpo.output.log import read_log
from reasoning_grpo.tools.review.replay import limits
from reasoning_grpo.tools.review.replay.system import replay_config
from tests import miniature
from tests.replay import forgeries
from tests.replay.trials import LONG_RECIPE
from tests.tampering import declare

pytestmark = pytest.mark.slow

SLOW = ["optimizer.learning_rate=1e-5", "selection.candidates=16", "eval.first_samples=999"]  # it reaches no target


def test_a_long_honest_run_passes_in_another_layout(quick_cli, replayed, benchmark_file, models, tmp_path):
    recipe = miniature.shrunk(benchmark_file, models("qwen2"), *LONG_RECIPE, "max_steps=60")
    assert quick_cli("run", "deepscaler", *recipe, f"output_dir={tmp_path}")[0] in (0, 1)
    reply = replayed(tmp_path, "system.micro_batch_tokens=384")
    assert (reply["passed"], reply["confirmed_steps"] + reply["undecided_steps"]) == (True, 60)


def test_a_departure_is_false_unless_the_two_replays_drift_apart(make_run, replayed, quick_cli, monkeypatch):
    monkeypatch.setenv("FORGE_FROM_STEP", "11")
    run = make_run(*SLOW, "system.checkpoint_every=11", steps=13, forger=forgeries.Jumping)
    assert replayed(run)["first_false_step"] == 11

    monkeypatch.setattr(limits, "DRIFT", 1e-12)  # how fast rounding grows depends on the CPU
    reply = replayed(run)
    assert (reply["passed"], reply["confirmed"]) == (True, False)
    assert (reply["confirmed_steps"], reply["undecided_steps"]) == (10, 3)
    assert "--from-checkpoint starts again at step 11" in json.dumps(reply["findings"])
    reply = replayed(run, "--from-checkpoint=11")
    assert (reply["confirmed"], reply["first_step"], reply["confirmed_steps"]) == (True, 12, 2)


def test_a_replay_takes_the_runs_numerical_settings_where_they_fit(make_run, monkeypatch):
    def settings(*overrides):
        system = replay_config(read_log(run), overrides).system
        return system.micro_batch_tokens, system.ranks

    monkeypatch.setattr("os.cpu_count", lambda: 4)
    run = make_run("system.micro_batch_tokens=20", steps=1)
    declare(run, "system.ranks", 2)
    assert (settings(), settings("system.micro_batch_tokens=99"), settings("system.ranks=1")) == (
        (20, 2),
        (99, 2),
        (20, 1),
    )
    declare(run, "system.ranks", 8)
    assert settings() == (20, 1)
    declare(run, "system.micro_batch_tokens", 10**12)
    assert settings() == (None, 1)


def test_under_lag_a_checkpoint_confirms_only_what_its_weights_or_later_ones_began(make_run, replayed, cli):
    run = make_run(
        *miniature.SEGMENTED, "rollout.max_lag=2", "system.checkpoint_every=2", "system.checkpoints_kept=9", steps=6
    )
    reply = replayed(run, "--from-checkpoint=2")
    assert (reply["confirmed"], reply["first_step"], reply["confirmed_steps"]) == (True, 5, 2)
    assert "leaves no step to confirm" in cli("replay", run, "--from-checkpoint=4")[2]
    assert "kept no checkpoint of step 3. It has 2, 4, 6." in cli("replay", run, "--from-checkpoint=3")[2]

    shutil.rmtree(run / "checkpoints/step_000002")
    (run / "checkpoints/step_000006").rename(run / "checkpoints/step_000002")
    assert replayed(run, "--from-checkpoint=2")["first_false_step"] == 3


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return shutil.os.mkdir, (str(self.path),)


def test_a_checkpoint_that_holds_code_is_not_loaded(make_run, cli, tmp_path):
    run = make_run("system.checkpoint_every=1", steps=2)
    (run / "checkpoints/step_000001/.metadata").write_bytes(pickle.dumps(MakesAFolder(tmp_path / "ran")))
    status, _, err = cli("replay", run, "--from-checkpoint=1")
    assert (status, "not a plain checkpoint" in err, (tmp_path / "ran").exists()) == (2, True, False)
