"""Settings of the loss at their extremes: no lower clip, and a mask that leaves nothing."""

import pytest
import torch

from reasoning_grpo.algorithm.loss import cispo_objective
from reasoning_grpo.config import load_config
from tests.comparing import metrics
from tests.processes import ROOT

FILES = ROOT / "tests/cases/files"


def test_cispo_without_a_lower_clip():
    loss = load_config(str(FILES / "cispo_without_lower_clip.yaml")).loss
    ratio, one = torch.tensor([1e-6, 0.5, 9.0]), torch.ones(3)
    weights, _ = cispo_objective(-one, ratio, one, loss.clip_low, loss.clip_high)
    assert weights.tolist() == pytest.approx([1e-6, 0.5, 4])


@pytest.mark.slow
def test_a_mask_of_everything_is_named_and_not_diluted(quick_cli, tmp_path):
    _, _, err = quick_cli("run", FILES / "everything_masked.yaml", "max_steps=3", f"output_dir={tmp_path}")
    trained = [step for step in metrics(tmp_path) if step["trained_tokens"]]
    assert any(step["groups_dropped"] for step in trained)  # so a mini-batch was empty
    assert {step["importance_mask_fraction"] for step in trained} == {1}
    assert err.count("loss.importance_bounds") == 1


def test_usual_bounds_get_no_warning(quick_cli, benchmark_file, tmp_path):
    mask = ["loss.importance_mask=token", "loss.importance_bounds=[0.5,5]"]
    _, _, err = quick_cli("run", benchmark_file, *mask, "max_steps=1", f"output_dir={tmp_path}")
    assert (metrics(tmp_path)[0]["importance_mask_fraction"], "learned nothing" in err) == (0, False)
