"""The first rank's own time for a step: dealing, collecting, recording and planning. The last line of stdout is JSON.

The code is the real one. The other ranks are played in this process and their time is taken out, so no time is spent
on the wire or in waiting, and nothing is trained.
"""

import argparse
import gc
import json
import pickle
import random
import tempfile
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from reasoning_grpo.rollout.dealing import Dealer
from reasoning_grpo.rollout.rounds import Rounds
from reasoning_grpo.rollout.sampler import Sampler

from reasoning_grpo.config import Config, changed, load_config
from reasoning_grpo.distributed.channel import SIZE, Channel
from reasoning_grpo.distributed.phases import PhaseTimer
from reasoning_grpo.models.files import fetch_model_config
from reasoning_grpo.models.shape import model_shape
from reasoning_grpo.records import Candidate, Completion, Request
from reasoning_grpo.rollout.environment import Attempt
from reasoning_grpo.runtime.launch.sizing import choose_layout
from reasoning_grpo.runtime.output.folder import RunFolder
from reasoning_grpo.runtime.output.logger import RunJournal
from reasoning_grpo.tools.bench.fixed_work import FixedEnvironment, synthetic_order
from reasoning_grpo.training.batching import deal_step
from reasoning_grpo.training.fsdp.packing import pack_samples

CPU = torch.device("cpu")


class NoiseEngine:
    def __init__(self) -> None:
        noise = random.Random(0)
        self._ids, self._logprobs = noise.choices(range(100_000), k=2**16), [-noise.random() for _ in range(2**16)]

    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        spans = [slice(one.seed % 2**15, one.seed % 2**15 + one.max_new_tokens) for one in requests]
        return [Completion(self._ids[span], self._logprobs[span], finished=False) for span in spans]


class EnvironmentWithText(FixedEnvironment):
    def judge(self, attempts: Sequence[Attempt]) -> list[Candidate]:
        texts = [f"{one.seed % 999:3} \\x\n" * (len(one.completion.token_ids) // 2) for one in attempts]
        return [
            Candidate(one.completion, text, self.verdict(one.seed)) for one, text in zip(attempts, texts, strict=True)
        ]


class PlayedRanks(Channel):
    """An engine makes its reply when the first rank asks for it."""

    def __init__(self, ranks: int, sampler: Sampler) -> None:
        self.rank, self.ranks, self.received_bytes, self.backend = 0, ranks, 0, self
        self.sent_bytes, self.their_seconds = 0, 0.0
        self._sampler, self._sent, self._reply = sampler, dict[int, torch.Tensor](), torch.empty(0)

    def send(self, tensors: list[torch.Tensor], rank: int, tag: int) -> "PlayedRanks":
        self.sent_bytes += tensors[0].nbytes
        self._sent[rank] = tensors[0]
        return self

    def recv(self, tensors: list[torch.Tensor], rank: int, tag: int) -> "PlayedRanks":
        if tag == SIZE:
            start = time.perf_counter()
            reply = pickle.dumps(self._sampler.extend(pickle.loads(self._sent.pop(rank).numpy().data)))
            self._reply = torch.frombuffer(bytearray(reply), dtype=torch.uint8)
            self.their_seconds += time.perf_counter() - start
        tensors[0].copy_(torch.tensor([len(self._reply)]) if tag == SIZE else self._reply)
        return self

    def wait(self) -> None:
        pass


def measure(config: Config, scratch: Path) -> dict[str, Any]:
    folder = fetch_model_config(config.model)
    layout, shape, environment = (
        choose_layout(config.system, folder),
        model_shape(folder),
        EnvironmentWithText(config, folder),
    )
    engine: Any = NoiseEngine()
    channel, timer = PlayedRanks(layout.ranks, Sampler(config, engine, environment, PhaseTimer(CPU))), PhaseTimer(CPU)
    rounds = Rounds(config, channel, environment, Dealer(channel, layout, None, timer), timer)
    order = synthetic_order(config)
    journal = RunJournal(config, RunFolder(scratch))
    parts: dict[str, float] = {}

    @contextmanager
    def timed(name: str) -> Iterator[None]:
        start = time.perf_counter() - channel.their_seconds
        yield
        parts[name] = time.perf_counter() - channel.their_seconds - start

    gc.freeze()  # as a rank does after its imports
    rounds.groups(1, order)  # this begins the later steps too
    rounds.finish()
    channel.received_bytes = channel.sent_bytes = 0
    with timed("collect"):
        groups = rounds.groups(2, order)
        rounds.finish()
    with timed("record"):
        journal.record_rollouts(2, groups)
        journal.wait_for_records()
    with timed("deal"):
        shares = deal_step(groups, config, shape, len(layout.trainers), config.system.micro_batch(on_cpu=False))
        own = channel.scatter(dict(enumerate(shares)), layout.trainers)
        assert own
        deque(map(pack_samples, filter(None, own.micro_batches)), maxlen=0)
        answers = sum(len(group.candidates) for group in groups)
        del groups, shares
    traffic = {"received_mb": channel.received_bytes / 1e6, "sent_mb": channel.sent_bytes / 1e6}
    return {"answers": answers, "seconds": sum(parts.values()), **parts, **traffic}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=2000, choices=range(1, 3585), metavar="N", help="in an answer")
    parser.add_argument("--segments", type=int, default=4, choices=range(1, 17), metavar="N")
    options = parser.parse_args()
    work = {"bench.median_tokens": options.tokens, "bench.spread": 0}
    work |= {"rollout.segments": options.segments, "rollout.max_lag": min(options.segments, 15)}
    with tempfile.TemporaryDirectory() as scratch:
        result = measure(changed(load_config("deepseek_v3", ["system=64x8xh100"]), work), Path(scratch))
    print(json.dumps(vars(options) | result))


if __name__ == "__main__":
    main()
