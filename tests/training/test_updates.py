"""Mini-batches, dithering, and the sampled evaluation."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from reasoning_grpo.models.weights import Rows
from reasoning_grpo.output.log import read_log
from reasoning_grpo.training import dither as dithering
from reasoning_grpo.training.batching import split_step
from reasoning_grpo.training.dither import dither
from tests import comparing, plain
from tests.miniature import read_rows
from tests.training.parity import assert_dither_follows_the_element, assert_same_mini_batches, make_learner

PLAIN = "system.trainer=examples.plain_trainer:PlainTrainer"
RECIPE = ["optimizer.mini_batches=3", "eval.samples=3", "optimizer.learning_rate=0.003", "seed=7"]


@given(st.lists(st.booleans(), min_size=1, max_size=9), st.integers(2, 5), st.data())
def test_the_split_is_fixed_even_and_loses_no_sample(kept, size, data):
    parts = data.draw(st.integers(1, len(kept) * size))

    def split(kept):
        groups = [plain.group(draw, [1], [([2], [0.0])] * size, [*range(size)] * one) for draw, one in enumerate(kept)]
        pieces = split_step(groups, size, parts)
        assert all(pieces)  # even a dropped part gives the guard something to compare
        return [[(*sample.id[1:], sample.advantage) for sample in plain.selected_samples(part)] for part in pieces]

    whole = split([True] * len(kept))
    assert [one for part in whole for one in part] == [(draw, n, n) for draw in range(len(kept)) for n in range(size)]
    assert (len(whole), max(map(len, whole)) - min(map(len, whole)) <= 1) == (parts, True)
    assert split(kept) == [[one for one in part if kept[one[0]]] for part in whole]


@pytest.mark.parametrize("trainer", ["system.trainer=fsdp", PLAIN])
def test_mini_batches_make_the_plain_updates(models, job, trainer):
    assert_same_mini_batches(models(), job, trainer)


@pytest.mark.slow
def test_both_agree_with_the_plain_trainer_and_resume(quick_cli, benchmark_file, tmp_path):
    for name, steps, *others in (("whole", 4), ("parts", 2), ("parts", 4), ("plain", 4, PLAIN)):
        settings = [*RECIPE, *others, "system.checkpoint_every=2", "resume=true", f"max_steps={steps}"]
        assert quick_cli("run", benchmark_file, *settings, f"output_dir={tmp_path / name}")[0] == 1
    comparing.assert_identical(tmp_path / "whole", tmp_path / "parts")
    comparing.assert_equal_up_to_rounding(tmp_path / "whole", tmp_path / "plain")
    assert max(row["clip_fraction"] for row in comparing.metrics(tmp_path / "whole")) > 0
    assert quick_cli("replay", tmp_path / "parts")[0] == 0

    rows = read_rows(tmp_path / "whole/evals/step_000004.jsonl")
    assert (len(rows), len({row["completion"] for row in rows}) > 13) == (39, True)
    assert read_log(tmp_path / "whole").curve()[-1].accuracy == sum(row["correct"] for row in rows) / 39
    assert "avg@3" in quick_cli("evaluate", benchmark_file, *RECIPE)[1]
    assert "more than a step's 16 samples" in quick_cli("run", benchmark_file, "optimizer.mini_batches=17")[2]


def dithered(published, seed=1, name="w"):
    master = published.float()
    dither(Rows(name, master), seed)
    return master


def test_every_bfloat16_value_rounds_back_to_itself():
    published = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
    published = published[published.isfinite()].expand(20, -1).contiguous()
    master = dithered(published)
    assert torch.equal(master.bfloat16().view(torch.int16), published.view(torch.int16))
    assert (master != published).float().mean() > 0.999
    finer = torch.full((9,), 1.001)
    assert torch.equal(dithered(finer.clone()), finer)


def test_a_small_update_shows_on_average_only_with_it():
    published = (1 + torch.rand(400, 500, generator=torch.Generator().manual_seed(0)) / 2).bfloat16()
    for master, expected in ((published.float(), 0), (dithered(published), 2e-4)):
        shown = (master + 2e-4).bfloat16().double() - published.double()
        assert shown.mean().item() == pytest.approx(expected, rel=0.05)


def test_the_draws_follow_the_seed_and_the_name_and_not_the_chunks(monkeypatch):
    ones = torch.ones(100, 100, dtype=torch.bfloat16) * 1.5
    draws = [dithered(ones), dithered(ones, seed=2), dithered(ones, name="v"), dithered(ones).roll(1), dithered(ones).T]
    correlations = torch.stack([one.flatten() for one in draws]).double().corrcoef() - torch.eye(len(draws))
    assert correlations.abs().max() < 0.05
    monkeypatch.setattr(dithering, "VALUES_AT_A_TIME", 333)
    assert torch.equal(dithered(ones), draws[0])


@pytest.mark.parametrize("trainer", ["system.trainer=fsdp", PLAIN])
def test_any_trainer_gets_it(models, job, trainer):
    assert_dither_follows_the_element(models("deepseek_v3"), job, trainer)


def test_fp32_and_a_run_without_the_key_are_not_dithered(models, job, tmp_path):
    plain.load(models()).bfloat16().save_pretrained(tmp_path)
    for dtype, key, moves in (
        (torch.float32, True, False),
        (torch.bfloat16, False, False),
        (torch.bfloat16, True, True),
    ):
        _, learner = make_learner(tmp_path, replace(job, dtype=dtype), f"optimizer.dither={key}")
        assert any((one != one.bfloat16()).any() for _, one in learner.trainer.weights()) == moves
