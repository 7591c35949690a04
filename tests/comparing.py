"""Comparing two runs by what they stored."""

import re

import pytest
import torch

from reasoning_grpo.models.writing import saved_weights
from reasoning_grpo.output.folder import RunFolder
from tests.miniature import read_rows

MEASURED = re.compile("second|mfu|idle|tflops|memory")  # these differ from one run to the next


def metrics(folder):
    rows = read_rows(folder / "metrics.jsonl")
    return [{name: value for name, value in row.items() if not MEASURED.search(name)} for row in rows]


def records(folder):
    return {path.relative_to(folder): path.read_text() for path in folder.glob("*/step_*.jsonl")}


def last_weights(folder):
    return dict(saved_weights(RunFolder(folder).checkpoints.published()[-1]))


def assert_identical(first, second):
    assert metrics(first) == metrics(second)
    assert records(first) == records(second)
    torch.testing.assert_close(last_weights(first), last_weights(second), atol=0, rtol=0)


def assert_equal_up_to_rounding(first, second, steps=None):
    """Given `steps`, the first run is only that beginning of the second."""
    assert records(first) == {
        path: text for path, text in records(second).items() if steps is None or path.stem <= f"step_{steps:06}"
    }
    for ours, theirs in zip(metrics(first), metrics(second)[:steps], strict=True):
        for name in ours.keys() - {"micro_batches", "expert_imbalance", "slot_use"}:
            assert ours[name] == pytest.approx(theirs[name], rel=1e-3, abs=1e-5), name
