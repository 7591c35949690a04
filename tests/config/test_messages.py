"""Mistakes get advice that fits, or none."""

from typing import get_args, get_origin

import pytest
import torch

from reasoning_grpo.config.schema import KEYS, RolloutConfig
from reasoning_grpo.training.guard import Guard

NUMERIC = [name for name, key in KEYS.items() if {int, float} & {key.field.annotation, *get_args(key.field.annotation)}]
NUMERIC = [name for name in NUMERIC if get_origin(KEYS[name].field.annotation) is not tuple]


@pytest.mark.slow
@pytest.mark.parametrize("value", ["1e300", "9" * 400])
def test_no_huge_number_gives_a_traceback(quick_cli, benchmark_file, tmp_path, value):
    for name in NUMERIC:
        settings = {"max_steps": 1, "output_dir": tmp_path / name, name: value}
        status, _, err = quick_cli("run", benchmark_file, *(f"{key}={one}" for key, one in settings.items()))
        switches_off = value == "1e300" and name in ("rollout.max_logprob_gap", "optimizer.clip_norm")
        assert status == 1 if switches_off else (status, name in err) == (2, True), (name, err)


@pytest.mark.parametrize(
    ("setting", "wanted", "unwanted"),
    [
        ("system.precision=fp8", "system.engine_options.quantization", "Did you mean"),
        ("system.precision=bf16", "Did you mean bfloat16", "fp32?"),
        ("logger=wandb", "Did you mean system.trackers", "eval.target"),
        ("banana=1", "--help", "Did you mean"),
        ("model.name=somewhere/config.json", "Give the model's folder, such as somewhere", "download"),
    ],
)
def test_advice(cli, setting, wanted, unwanted):
    status, _, err = cli("run", "division=open", setting)
    assert (status, wanted in err, unwanted in err) == (2, True, False), err


def test_an_honest_run_in_bfloat16_passes_the_guard_at_a_low_temperature(
    quick_cli, benchmark_file, job, tmp_path, monkeypatch
):
    monkeypatch.setitem(vars(job), "dtype", torch.bfloat16)
    settings = ["rollout.temperature=0.02", "selection.bounds=null", "system.skip_zero_advantage=false", "max_steps=4"]
    status, out, err = quick_cli("run", benchmark_file, *settings, f"output_dir={tmp_path}")
    assert (status, "No weights will be kept" in out) == (1, True), err
    assert [
        Guard.of(RolloutConfig(temperature=temperature), "bfloat16").mismatch_limit for temperature in (1, 0.5, 0.02)
    ] == [0.1, 0.1, 2.5]
