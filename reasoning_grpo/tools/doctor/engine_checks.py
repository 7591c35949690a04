"""The clauses of the engine's contract. Each leaves the engine awake, with the starting weights."""

from collections import Counter
from collections.abc import Sequence

import torch

from reasoning_grpo.config.rounding import ROUNDING
from reasoning_grpo.models.weights import checkpoint_tensors
from reasoning_grpo.records import Completion, Request
from reasoning_grpo.rollout.engine import Engine
from reasoning_grpo.runtime.launch.context import RankContext
from reasoning_grpo.tools.doctor.checks import Result, judged, within, worst
from reasoning_grpo.tools.doctor.plain_model import PlainModel

TEMPERATURE = 0.6
SHORT_PROMPT = [1, 5]
LONG_PROMPT = [1] + [4 + number % 17 for number in range(150)]  # longer than any block of a cache
PROMPTS = [LONG_PROMPT, SHORT_PROMPT, [1, 9, 9, 4]]
DRAWS, BINS = 2000, 16
CHI_SQUARED_LIMIT = 57  # honest draws pass it once in a million times


class EngineChecks:
    def __init__(self, rank: RankContext, engine: Engine, stop_ids: Sequence[int]) -> None:
        self._rank, self._engine, self._stop_ids = rank, engine, set(stop_ids)
        self._rounding = ROUNDING[rank.job.precision]
        self._plain = PlainModel(rank.model_folder, rank.config)

    def engine(self) -> Result:
        what = f"{self._engine.name}: its log-probs differ from a plain model's by {{}}"
        result = within(self._gap(self._plain), self._rounding.guard_gap, what)
        fell_back = self._rank.config.system.engine == "auto" and self._engine.name != "vllm"
        if result.status == "ok" and fell_back and self._rank.job.device.type != "cpu":
            return Result(
                "warning", result.detail, "vLLM is not installed for this device, so generation will be slow."
            )
        return result

    def sampling(self) -> Result:
        """The model's generation config asks for top-k and top-p, which must have no effect."""
        temperature = 1.5
        counts = Counter(one.token_ids[0] for one in self._sample(SHORT_PROMPT, DRAWS, 1, temperature))
        chances, ids = (self._plain.next_logits(SHORT_PROMPT) / temperature).softmax(-1).sort()
        bins = ((chances.cumsum(0) - chances) * BINS).long().clamp(max=BINS - 1)  # of about equal chance
        expected = bins.bincount(DRAWS * chances)
        observed = bins.bincount(torch.tensor([float(counts[token]) for token in ids.tolist()]))
        chi_squared = ((observed - expected).square() / expected.clamp(min=1)).sum().item()
        return within(
            chi_squared, CHI_SQUARED_LIMIT, f"Against the whole distribution, {DRAWS} draws have a χ² of {{}}"
        )

    def seeds(self) -> Result:
        requests = [Request(SHORT_PROMPT, seed, 1.0, 2) for seed in range(32)]
        first = [tuple(one.token_ids) for one in self._engine.generate(requests)]
        other_batch = [*requests[::-1], Request(LONG_PROMPT, 0, 1.0, 1)]
        again = [tuple(one.token_ids) for one in self._engine.generate(other_batch)][-2::-1]
        repeated = sum(one == other for one, other in zip(first, again, strict=True))
        needed = 32 if self._rank.job.precision == "fp32" else 16  # bfloat16 rounds otherwise in another batch
        detail = f"32 seeds gave {len(set(first))} different answers, and {repeated} gave the same in another batch."
        return judged(len(set(first)) > 16 and repeated >= needed, detail)

    def stop_tokens(self) -> Result:
        answers = self._sample(SHORT_PROMPT, 600, 2, 2.0)
        for answer in answers:
            ids, stopped = answer.token_ids, answer.token_ids[-1] in self._stop_ids
            has_its_length = len(ids) <= 2 if stopped else len(ids) == 2
            if answer.finished != stopped or not has_its_length or self._stop_ids.intersection(ids[:-1]):
                return judged(False, f"With 2 tokens allowed, it gave {ids} and finished={answer.finished}.")
        endings = {(one.token_ids[-1], len(one.token_ids)) for one in answers if one.finished}
        is_whole = {stop for stop, _ in endings} == self._stop_ids and {length for _, length in endings} == {1, 2}
        return judged(
            is_whole, f"Answers ended at {len({stop for stop, _ in endings})} of {len(self._stop_ids)} stop ids."
        )

    def greedy(self) -> Result:
        shortfalls = []
        for prompt in PROMPTS:
            (answer,) = self._sample(prompt, 1, 8, 0.0)
            for place, token in enumerate(answer.token_ids):
                logits = self._plain.next_logits(prompt + answer.token_ids[:place])
                shortfalls.append((logits.max() - logits[token]).item())
        return within(max(shortfalls), self._rounding.near_tie, "At temperature 0, a token trails the best by {} nats")

    def new_weights(self) -> Result:
        """Every tensor changes, while the long prompt is in the engine's cache."""
        other, noise = PlainModel(self._rank.model_folder, self._rank.config), torch.Generator().manual_seed(0)
        other.load(
            {name: one * (0.5 + torch.rand(one.shape, generator=noise)) for name, one in other.weights().items()}
        )
        self._gap(self._plain)
        results = []
        for weights in (other, self._plain):
            self._load(weights)
            what = "With new weights, it differs from a plain model by {}"
            results.append(within(self._gap(weights), self._rounding.guard_gap, what))
        return worst(results)

    def sleep_and_wake(self) -> Result:
        if self._rank.config.system.rollout_ranks or not self._rank.layout.engine.sleeps:
            return Result("ok", "In this layout the engine never sleeps.")
        for _ in range(2):
            self._engine.sleep()
            self._load(self._plain)
        what = "After two sleeps, it differs from a plain model by {}"
        return within(self._gap(self._plain), self._rounding.guard_gap, what)

    def _sample(self, prompt: list[int], count: int, length: int, temperature: float) -> list[Completion]:
        return self._engine.generate([Request(prompt, seed, temperature, length) for seed in range(count)])

    def _gap(self, plain: PlainModel) -> float:
        prompts = PROMPTS * 4
        requests = [Request(prompt, seed, TEMPERATURE, 4 + seed % 5) for seed, prompt in enumerate(prompts)]
        return plain.gap(list(zip(prompts, self._engine.generate(requests), strict=True)), TEMPERATURE)

    def _load(self, plain: PlainModel) -> None:
        job, layout = self._rank.job, self._rank.layout.engine
        takes_own = getattr(self._engine, "takes_own_experts", False)
        tensors = checkpoint_tensors(
            plain.model, lambda count: layout.own_experts(job.rank, count) if takes_own else range(count)
        )
        buffers = dict(plain.model.named_buffers())  # these keep their precision
        self._engine.load_weights(
            (name, one.to(job.device, one.dtype if name in buffers else job.dtype)) for name, one in tensors.items()
        )
