"""Time rank 0's own work in a step: dispatching, gathering, recording and batching. The last line of stdout is JSON.

The code is the real one. The other ranks are simulated in this process and their time is subtracted, so no time is
spent on the network or in waiting, and nothing is trained.
"""

import argparse
import gc
import json
import pickle
import random
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import torch

from reasoning_grpo.config import Config, changed, load_config
from reasoning_grpo.distributed.channel import SIZE, Channel
from reasoning_grpo.distributed.job import Job
from reasoning_grpo.launch.sizing import choose_layout
from reasoning_grpo.loop import assign_advantages, select_samples
from reasoning_grpo.models.folders import fetch_model_config
from reasoning_grpo.models.shape import model_shape
from reasoning_grpo.output.folder import RunFolder
from reasoning_grpo.output.logger import RunLogger
from reasoning_grpo.records import Completion, Group, Request, Sample, Status
from reasoning_grpo.rollout.manager import RolloutManager
from reasoning_grpo.rollout.worker import RolloutWorker, last_segment
from reasoning_grpo.tools.bench.fixed_work import FixedEnvironment, synthetic_order
from reasoning_grpo.training.batching import shard_mini_batch
from reasoning_grpo.training.fsdp.packing import pack_samples


class NoiseEngine:
    def __init__(self, vocabulary: int) -> None:
        noise = random.Random(0)
        self._ids = noise.choices(range(vocabulary), k=2**16)
        self._logprobs = [-noise.random() for _ in range(2**16)]

    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        spans = [slice(request.seed % 2**15, request.seed % 2**15 + request.max_new_tokens) for request in requests]
        return [Completion(self._ids[span], self._logprobs[span], finished=False) for span in spans]


class EnvironmentWithText(FixedEnvironment):
    def compute_rewards(self, samples: Sequence[Sample]) -> None:
        super().compute_rewards(samples)
        for sample in samples:
            sample.text = f"{sample.id.group % 999:3} \\x\n" * (len(sample.completion.token_ids) // 2)


class SimulatedRanks(Channel):
    """Rank 0's channel, and its backend too. A rollout worker computes its reply when rank 0 asks for it."""

    def __init__(self, ranks: int, reply_to: Callable[[list[Sample]], Any]) -> None:
        self.rank, self.ranks, self.received_bytes, self.backend = 0, ranks, 0, self
        self.sent_bytes, self.worker_seconds = 0, 0.0
        self._reply_to, self._sent, self._reply = reply_to, dict[int, torch.Tensor](), torch.empty(0)

    def send(self, tensors: list[torch.Tensor], rank: int, tag: int) -> Self:
        self.sent_bytes += tensors[0].nbytes
        self._sent[rank] = tensors[0]
        return self

    def recv(self, tensors: list[torch.Tensor], rank: int, tag: int) -> Self:
        if tag == SIZE:
            start = time.perf_counter()
            reply = pickle.dumps(self._reply_to(pickle.loads(self._sent.pop(rank).numpy().data)))
            self._reply = torch.frombuffer(bytearray(reply), dtype=torch.uint8)
            self.worker_seconds += time.perf_counter() - start
        tensors[0].copy_(torch.tensor([len(self._reply)]) if tag == SIZE else self._reply)
        return self

    def wait(self) -> None:
        pass


def measure(config: Config, scratch: Path) -> dict[str, Any]:
    folder = fetch_model_config(config.model)
    layout, shape = choose_layout(config.system, folder), model_shape(folder)
    environment, problems = EnvironmentWithText(config, folder), synthetic_order(config)
    engine: Any = NoiseEngine(shape.config.vocab_size)
    worker = RolloutWorker(config, engine, environment, torch.bfloat16, shape.config.vocab_size)

    def reply_to(shard: list[Sample]) -> tuple[list[Sample], float]:
        worker.generate(shard, config.rollout.temperature, config.rollout.schedule.segment_tokens)
        environment.compute_rewards([sample for sample in shard if sample.status is Status.GENERATED])
        return list(map(last_segment, shard)), worker.engine_seconds

    channel = SimulatedRanks(layout.ranks, reply_to)
    job = Job(0, len(layout.trainers), torch.device("cpu"), torch.bfloat16, True, False, channel, None)
    rollouts = RolloutManager(config, job, layout, environment, worker=None, weight_sync=None)
    logger = RunLogger(config, RunFolder(scratch))
    parts: dict[str, float] = {}

    def roll_out(step: int) -> list[Group]:
        rollouts.gather(rollouts.generate(step, problems))
        groups = rollouts.take_groups(step)
        for group in groups:
            select_samples(group, config.selection)
            assign_advantages(group, config.loss)
        return groups

    @contextmanager
    def timed(name: str) -> Iterator[None]:
        start = time.perf_counter() - channel.worker_seconds
        yield
        parts[name] = time.perf_counter() - channel.worker_seconds - start

    gc.freeze()  # as a rank does after its imports
    roll_out(1)  # this begins the later steps too
    channel.received_bytes = channel.sent_bytes = 0
    with timed("collect"):
        groups = roll_out(2)
    with timed("record"):
        logger.record_rollouts(2, groups)
        logger.wait_for_records()
    with timed("dispatch"):
        shards = shard_mini_batch(groups, config, shape, job.ranks, config.system.micro_batch(on_cpu=False))
        shard = channel.scatter(dict(enumerate(shards)), layout.trainers)
        assert shard
        micro_batches, _ = shard
        deque(map(pack_samples, filter(None, micro_batches)), maxlen=0)
        completions = sum(len(group.samples) for group in groups)
        del groups, shards
    traffic = {"received_mb": channel.received_bytes / 1e6, "sent_mb": channel.sent_bytes / 1e6}
    return {"answers": completions, "seconds": sum(parts.values()), **parts, **traffic}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=2000, choices=range(1, 3585), metavar="N", help="per completion")
    parser.add_argument("--segments", type=int, default=4, choices=range(1, 17), metavar="N")
    options = parser.parse_args()
    work = {"bench.median_tokens": options.tokens, "bench.spread": 0}
    work |= {"rollout.segments": options.segments, "rollout.max_lag": min(options.segments, 15)}
    with tempfile.TemporaryDirectory() as scratch:
        result = measure(changed(load_config("deepseek_v3", ["system=64x8xh100"]), work), Path(scratch))
    print(json.dumps(vars(options) | result))


if __name__ == "__main__":
    main()
