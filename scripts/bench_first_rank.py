"""The first rank's own time for a step: dealing, collecting, recording and planning. The last line of stdout is JSON.

The code is the real one. The other ranks are played by a transport that has their messages ready, so no time is
spent on the wire or in waiting, and nothing is trained.
"""

import argparse
import json
import pickle
import random
import tempfile
import time
from collections import deque
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

from reasoning_grpo.config import Config, changed, load_config
from reasoning_grpo.distributed.channel import CONTENT, Channel
from reasoning_grpo.distributed.job import Job
from reasoning_grpo.distributed.sizing import choose_layout
from reasoning_grpo.models.files import fetch_model_config
from reasoning_grpo.models.shape import model_shape
from reasoning_grpo.records import Candidate, Completion, Group, Problem, Verdict
from reasoning_grpo.rollout.workers import Workers
from reasoning_grpo.runs.folder import RunFolder
from reasoning_grpo.runs.phases import PhaseTimer
from reasoning_grpo.runs.run_journal import RunJournal
from reasoning_grpo.training.batching import deal_step
from reasoning_grpo.training.packing import pack_samples


class PlayedRanks(Channel):
    def __init__(self, ranks: int) -> None:
        self.rank, self.ranks, self.received_bytes, self.backend = 0, ranks, 0, self
        self.sent_bytes, self.waiting = 0, deque[torch.Tensor]()

    def expect(self, value: Any) -> None:
        content = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        self.waiting += [torch.tensor([len(content)]), content]

    def send(self, tensors: list[torch.Tensor], rank: int, tag: int) -> "PlayedRanks":
        self.sent_bytes += tensors[0].nbytes * (tag == CONTENT)
        return self

    def recv(self, tensors: list[torch.Tensor], rank: int, tag: int) -> "PlayedRanks":
        tensors[0].copy_(self.waiting.popleft())
        return self

    def wait(self) -> None:
        pass


def made_up_group(config: Config, draw: int, problem: Problem, tokens: int) -> Group:
    noise, size = random.Random(draw), config.selection.group_size
    group = Group(draw, problem, noise.choices(range(100_000), k=128), 0, chosen=list(range(size)))
    for number in range(size):
        answer = Completion(noise.choices(range(100_000), k=tokens), [-noise.random() for _ in range(tokens)], True)
        group.candidates.append(Candidate(answer, f"{number:3} \\x\n" * (tokens // 2), Verdict.WRONG))
        group.advantages.append((-1.0) ** number)
    return group


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=2000, choices=range(1, 3585), metavar="N", help="in an answer")
    tokens = parser.parse_args().tokens
    config = load_config("deepseek_v3", ["system=64x8xh100"])
    folder, device = fetch_model_config(config.model), torch.device("cpu")
    layout, shape = choose_layout(config.system, folder), model_shape(folder)
    problems = [Problem(str(draw), "x" * 400, "1") for draw in range(config.prompts_per_step)]
    channel = PlayedRanks(layout.ranks)
    for _ in range(layout.ranks - 1):
        channel.expect(("played", {}, True))
    job = Job(0, len(layout.trainers), device, torch.bfloat16, True, False, channel, None)
    workers = Workers(job, layout, None, PhaseTimer(device))
    for engine in layout.engines:
        draws, _ = layout.deal(engine, len(problems))
        channel.expect([made_up_group(config, draw, problems[draw], tokens) for draw in draws])

    with tempfile.TemporaryDirectory() as scratch:
        journal = RunJournal(changed(config, {"rollout.max_lag": 0}), RunFolder(Path(scratch)))  # so that it waits
        marks = [time.perf_counter()]
        groups = workers.collect(workers.generate(1, problems))
        marks.append(time.perf_counter())
        journal.record_rollouts(1, groups)
        marks.append(time.perf_counter())
        shares = deal_step(groups, config, shape, job.ranks, config.system.micro_batch(on_cpu=False))
        own = channel.scatter(dict(enumerate(shares)), layout.trainers)
        assert own
        deque(map(pack_samples, filter(None, own.micro_batches)), maxlen=0)
        answers = sum(len(group.candidates) for group in groups)
        del groups, shares
        marks.append(time.perf_counter())
    parts = {
        name: end - start for name, (start, end) in zip(("collect", "record", "deal"), pairwise(marks), strict=True)
    }
    traffic = {"received_mb": channel.received_bytes / 1e6, "sent_mb": channel.sent_bytes / 1e6}
    print(json.dumps({"answers": answers, "tokens": tokens, "seconds": sum(parts.values()), **parts, **traffic}))


if __name__ == "__main__":
    main()
