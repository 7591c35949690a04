"""Long runs: drift is undecided, a sudden departure is false, and a checkpoint starts afresh."""

import json
import math
import pickle
import shutil

import pytest
import torch

from reasoning_grpo.config import load_config
from reasoning_grpo.config.rounding import ROUNDING
from reasoning_grpo.runtime.output.log import read_log
from reasoning_grpo.tools.review.replay.drift import STRICT_STEPS, Drift, Levels, Outliers
from reasoning_grpo.tools.review.replay.near_ties import WatchingLearner
from reasoning_grpo.tools.review.replay.system import replay_config
from reasoning_grpo.training.batching import DUMMY_SAMPLE
from reasoning_grpo.training.protocol import MicroBatch
from tests import miniature
from tests.replay import forgeries
from tests.replay.limits import LONG_RECIPE
from tests.tampering import declare

SLOW = ["optimizer.learning_rate=1e-5", "selection.candidates=16", "eval.first_samples=999"]  # it reaches no target


@pytest.mark.slow
def test_a_long_honest_run_passes_in_another_layout(quick_cli, replayed, benchmark_file, models, tmp_path):
    recipe = miniature.shrunk(benchmark_file, models("qwen2"), *LONG_RECIPE, "max_steps=60")
    assert quick_cli("run", "deepscaler", *recipe, f"output_dir={tmp_path}")[0] in (0, 1)
    reply = replayed(tmp_path, "system.micro_batch_tokens=384")
    assert (reply["confirmed"], reply["confirmed_steps"] + reply["undecided_steps"]) == (True, 60)


@pytest.mark.slow
def test_gradual_drift_is_undecided_until_a_checkpoint(make_run, replayed, quick_cli):
    run = make_run(*SLOW, "system.checkpoint_every=26", steps=28, forger=forgeries.Drifting)
    reply = replayed(run)
    assert (reply["confirmed"], reply["confirmed_steps"] + reply["undecided_steps"]) == (True, 28)
    assert STRICT_STEPS <= reply["confirmed_steps"] < 26
    assert "--from-checkpoint starts again at step 26" in json.dumps(reply["findings"])
    assert f"and {reply['undecided_steps']} are undecided" in quick_cli("review", run, "--replay")[1]
    reply = replayed(run, "--from-checkpoint=26")
    assert (reply["confirmed"], reply["first_step"], reply["confirmed_steps"]) == (True, 27, 2)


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


@pytest.mark.slow
@pytest.mark.parametrize("precision", ROUNDING)
def test_a_sudden_departure_is_false_after_the_strict_steps_too(make_run, verdict, monkeypatch, precision):
    monkeypatch.setenv("FORGE_FROM_STEP", str(step := STRICT_STEPS + 3))
    run = make_run(*SLOW, f"system.precision={precision}", steps=step, forger=forgeries.Jumping)
    assert verdict(run)[0] == step


@pytest.mark.parametrize(
    ("steps", "before", "now", "is_explained"),
    [
        (STRICT_STEPS, Levels(0.5), Levels(2), True),
        (STRICT_STEPS - 1, Levels(0.5), Levels(2), False),
        (90, Levels(0.01), Levels(2), False),
        (90, Levels(5), Levels(200), False),
        (90, Levels(0.01, 0.5), Levels(2), True),  # a token crossed a clip bound in the step before
        (90, Levels(0.1), Levels(0.1, 10), True),
        (90, Levels(0.002), Levels(0.002, 10), False),
    ],
)
def test_only_gradual_growth_after_the_first_steps_is_drift(steps, before, now, is_explained):
    assert Drift(Outliers(0, 0), ROUNDING["fp32"].drift_growth, steps, before).explains(now) == is_explained


def test_a_near_tie_explains_a_jump_of_one_tokens_size_for_a_few_steps():
    def explains(update_tokens, steps_later):
        drift = Drift(Outliers(0, 0), ROUNDING["fp32"].drift_growth, 35, Levels(0.01))
        drift.allow_jump(update_tokens, ROUNDING["fp32"].step_gap)
        drift.steps += steps_later
        return drift.explains(Levels(20, 3))

    assert (explains(16, 1), explains(16, 5), explains(60_000, 1)) == (True, False, False)


@pytest.mark.parametrize(("ratio", "flips"), [(1.28 + 1e-5, 1), (1.27, 0), (0.8, 0)])
def test_a_near_tie_is_a_token_at_the_bound_that_would_clip_it(ratio, flips):
    learner, ones = object.__new__(WatchingLearner), torch.ones(1)
    learner._config, learner.noise = load_config("tiny"), 1e-4
    batch = MicroBatch([DUMMY_SAMPLE], ones, ones.bool(), -ones, old_logprobs=-ones)
    assert learner._flips(batch, math.log(ratio) - ones) == flips


@pytest.mark.slow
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
