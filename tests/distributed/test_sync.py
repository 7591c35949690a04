"""Faults that the guard's limit in bfloat16 would let through."""

from dataclasses import replace
from itertools import islice

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from reasoning_grpo.distributed.layout import EngineLayout, Layout
from reasoning_grpo.distributed.transfer_plan import ExpertExchange, TransferPlan
from reasoning_grpo.distributed.weight_sync import WeightSync
from reasoning_grpo.errors import RunFailed
from reasoning_grpo.models.weights import checksum, checksummed
from reasoning_grpo.training.learner import Learner
from tests.training.parity import make_learner, synced

FAULTY = "system.engine=tests.rollout.faulty_engines"


@pytest.fixture(scope="module")
def job(job):
    return replace(job, dtype=torch.bfloat16)


@pytest.fixture
def run(quick_cli, benchmark_file, models, tmp_path):
    def in_bfloat16(*settings):
        slowly = ["optimizer.learning_rate=1e-6", "max_steps=3", f"model.name={models('qwen3_moe')}"]
        slowly += ["prompts_per_step=12"]  # so that every step has a group to train on
        status, _, err = quick_cli("run", benchmark_file, *slowly, *settings, f"output_dir={tmp_path}")
        return status, err

    return in_bfloat16


@pytest.mark.slow
def test_an_honest_sync_passes(run):
    assert run() == (1, "")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "message"),
    [("Late", "version 2 failed"), ("Swapping", "such as model.layers.0.mlp.experts.0."), ("Deaf", "left out")],
)
def test_an_engine_that_loads_the_wrong_weights_stops_the_run(run, engine, message):
    status, err = run(f"{FAULTY}:{engine}")
    assert (status, message in err) == (3, True), err


@pytest.mark.slow
def test_a_trainer_that_sends_an_old_version_stops_the_run(run, monkeypatch):
    monkeypatch.setattr(Learner, "weights", lambda self, weights=Learner.weights: replace(weights(self), version=0))
    status, err = run()
    assert (status, "version 1 carries another version" in err) == (3, True), err


def test_a_tensor_that_is_lost_on_the_way_stops_the_run(run, monkeypatch):
    def emptied(self, transfer, stacked, exchange=WeightSync._exchange_experts):
        return (
            (name, torch.zeros_like(one) if ".2.down" in name else one)
            for name, one in exchange(self, transfer, stacked)
        )

    monkeypatch.setattr(WeightSync, "_exchange_experts", emptied)
    status, err = run()
    assert (status, "loaded 2 tensors whose checksums" in err) == (3, True), err


def test_an_engine_must_take_the_whole_stream(models, job):
    def hasty(stream):
        taken = {}
        list(islice(checksummed(stream, taken), 5))
        return taken

    with pytest.raises(RunFailed, match="left out"):
        synced(models(), job, make_learner(models(), job)[1], hasty)


@given(st.integers(2, 40), st.integers(1, 9), st.sampled_from([torch.float32, torch.bfloat16]), st.randoms())
def test_checksums_add_up_over_shards_and_notice_one_bit_or_swapped_rows(rows, columns, dtype, random):
    matrix = torch.randn(rows, columns, generator=torch.Generator().manual_seed(rows)).to(dtype)
    cut = random.randrange(rows + 1)
    assert checksum(matrix[:cut]) + checksum(matrix[cut:], cut) == checksum(matrix)
    assert checksum(matrix.flip(0)) != checksum(matrix)
    damaged = matrix.clone()
    damaged.view(torch.uint8)[random.randrange(rows), random.randrange(columns * matrix.itemsize)] ^= (
        1 << random.randrange(8)
    )
    assert checksum(damaged) != checksum(matrix)


@given(*[st.integers(1, 3)] * 5, st.booleans(), st.booleans(), st.integers(1, 9))
def test_each_row_of_a_ranks_experts_is_sent_to_it_once(
    copies, row_parts, expert_ranks, engines, size, shared, parallel, rows
):
    trainers = copies * row_parts * expert_ranks
    workers, engine = (
        (0, EngineLayout(expert_ranks, parallel)) if shared else (engines * size, EngineLayout(size, parallel))
    )
    layout = Layout(trainers + workers, workers, row_parts * expert_ranks, expert_ranks, engine=engine)
    rounds = [ExpertExchange("", torch.empty(6, rows, 1), slice(first, first + 4)) for first in (0, 4)]
    plan = TransferPlan(layout, rounds, {}, [])
    for place, generator in enumerate(layout.generators):
        pieces = [plan.piece(trainer, generator, one) for one in rounds for trainer in range(layout.ranks)]
        arrived = sorted((expert, row) for piece in pieces for expert in piece.experts for row in piece.rows)
        assert arrived == [(expert, row) for expert in engine.own_experts(place, 6) for row in range(rows)]
    assert plan.traffic()[0].total() == plan.traffic()[1].total()
