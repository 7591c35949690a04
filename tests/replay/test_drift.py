"""Long runs: drift is undecided, a sudden departure is false, and a checkpoint starts afresh."""

import json
import pickle
import shutil

import pytest

from reasoning_grpo.config.rounding import ROUNDING
from reasoning_grpo.tools.review.replay.drift import STRICT_STEPS, Drift, Levels, Outliers
from tests import miniature
from tests.replay import forgeries
from tests.tampering import declare

OTHER_LAYOUT = "system.micro_batch_tokens=384"


def long_recipe(benchmark_file, model, *changes):
    """`deepscaler`'s recipe, at a rate that makes its rounding differences grow within 100 steps."""
    settings = ["max_steps=100", "optimizer.learning_rate=2e-4", "system.micro_batch_tokens=20"]
    settings += ["data.question_column=question", "system.engine=transformers"]
    return ["deepscaler", *miniature.shrunk(benchmark_file, model, *settings, *changes)]


@pytest.mark.slow
def test_an_honest_run_that_drifts_is_undecided_and_its_own_settings_confirm_it(
    quick_cli, replayed, benchmark_file, models, tmp_path
):
    settings = ["max_steps=60", "system.checkpoint_every=52", f"output_dir={tmp_path}"]
    assert quick_cli("run", *long_recipe(benchmark_file, models("qwen2"), *settings))[0] == 1
    # Which step drifts depends on the CPU's rounding, so a difference of that size is planted: β₂'s 7th digit.
    drifting = shutil.copytree(tmp_path, tmp_path / "drifting")
    declare(drifting, "opt_adamw_beta_2", 0.999 + 1e-7)
    reply = replayed(drifting, OTHER_LAYOUT)
    assert (reply["confirmed"], reply["confirmed_steps"] + reply["undecided_steps"]) == (True, 60)
    assert STRICT_STEPS <= reply["confirmed_steps"] < 60
    assert "--from-checkpoint starts again at step 52" in json.dumps(reply["findings"])

    reply = replayed(drifting, OTHER_LAYOUT, "--from-checkpoint=52")
    assert (reply["confirmed"], reply["first_step"], reply["confirmed_steps"]) == (True, 53, 8)
    assert replayed(tmp_path)["confirmed_steps"] == 60


@pytest.mark.slow
@pytest.mark.parametrize("precision", ROUNDING)
def test_a_sudden_departure_is_false_after_the_strict_steps_too(make_run, verdict, monkeypatch, precision):
    monkeypatch.setenv("FORGE_FROM_STEP", str(step := STRICT_STEPS + 3))
    settings = [f"system.precision={precision}", "optimizer.learning_rate=1e-5", "selection.candidates=16"]
    run = make_run(*settings, "eval.first_samples=999", steps=step, forger=forgeries.Jumping)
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
