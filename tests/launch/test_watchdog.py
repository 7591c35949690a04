"""Whom the watchdog blames, and when, from heartbeats that are written for it."""

import json

import pytest
import torch
import torch.distributed as dist

from reasoning_grpo import activity
from reasoning_grpo.config.schema import SystemConfig
from reasoning_grpo.launch.watchdog import Watchdog, _collectives, heartbeat_file

READING = '  File "/code/training/metrics.py", line 1, in update_metrics\n'
BACKWARD = '  File "/torch/autograd/graph.py", line 1, in _engine_run_backward\n'
COLLECTIVE = '  File "/torch/distributed/distributed_c10d.py", line 1, in all_reduce\n'


def verdict(folder, stacks, phase="training", stops_at=lambda rank: 1, frozen=None):
    """The seconds until the job is ended, and the cause."""
    watchdog = Watchdog(SystemConfig(ranks=len(stacks)), folder)
    for beat in range(1, 400):
        for rank, stack in enumerate(stacks):
            signs = {"beats": 1 if rank == frozen else beat, "moves": min(beat, stops_at(rank))}
            heartbeat_file(folder, rank).write_text(json.dumps(signs | {"phase": phase, "stack": stack}))
        if hang := watchdog.look(20):
            return 20 * beat, hang.cause


@pytest.mark.parametrize("fifth", [READING, BACKWARD])
def test_nobody_is_named_when_nccl_leaves_the_healthy_ranks_alike(tmp_path, fifth):
    assert "none stands out" in verdict(tmp_path, [*[READING] * 5, fifth, READING])[1]


def test_a_rank_that_stands_out_is_named(tmp_path):
    assert verdict(tmp_path, [COLLECTIVE, COLLECTIVE, READING])[1].startswith("Rank 2")
    assert verdict(tmp_path, [READING] * 3, stops_at=lambda rank: 1 if rank == 1 else 9)[1].startswith("Rank 1")


def test_a_save_has_a_limit_of_its_own_unless_a_rank_is_frozen(tmp_path):
    assert verdict(tmp_path, [READING] * 2)[0] == 480
    seconds, cause = verdict(tmp_path, [READING] * 2, activity.SAVING)
    assert (seconds, "system.checkpoint_seconds=3600" in cause) == (2720, True)
    assert verdict(tmp_path, [READING] * 2, activity.SAVING, frozen=1)[0] == 480


def test_the_flight_recorder_counts_a_ranks_collectives(job):
    dist.all_reduce(torch.ones(1))
    before = _collectives()
    dist.all_reduce(torch.ones(1))
    assert "last_completed_collective" in before != _collectives()
