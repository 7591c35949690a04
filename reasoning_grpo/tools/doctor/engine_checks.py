"""Check an engine against its protocol. Each check leaves it awake, with the initial weights."""

from collections import Counter
from collections.abc import Sequence

import torch

from reasoning_grpo.config import changed
from reasoning_grpo.config.rounding import ROUNDING
from reasoning_grpo.launch.stages import RankContext
from reasoning_grpo.models.weights import checkpoint_tensors
from reasoning_grpo.records import Completion, Request, Sample, SampleId, turns_of
from reasoning_grpo.rollout.engine import Engine, EngineExtras, continues_episodes
from reasoning_grpo.rollout.sampling_rule import follows_sampling_rule
from reasoning_grpo.rollout.worker import RolloutWorker
from reasoning_grpo.tools.bench.fixed_work import FixedEnvironment
from reasoning_grpo.tools.doctor.checks import found, passed_if, within
from reasoning_grpo.tools.doctor.plain_model import PlainModel
from reasoning_grpo.tools.findings import Finding, worst

TEMPERATURE = 0.6
SHORT_PROMPT = [1, 5]
LONG_PROMPT = [1] + [4 + number % 17 for number in range(150)]  # longer than any block of a cache
PROMPTS = [LONG_PROMPT, SHORT_PROMPT, [1, 9, 9, 4]]
DRAWS, BINS = 2000, 16
CHI_SQUARED_LIMIT = 57  # correct sampling exceeds it once in a million times
# Three turns of unequal lengths, which with the shorter prompts still fit a miniature's context.
EPISODES = {
    "bench.turns": 3,
    "bench.reply_tokens": 20,
    "bench.median_tokens": 12,
    "bench.min_tokens": 3,
    "rollout.max_new_tokens": 64,
}


class EngineChecks:
    def __init__(self, rank: RankContext, engine: Engine, stop_ids: Sequence[int]) -> None:
        self._rank, self._engine, self._stop_ids = rank, engine, set(stop_ids)
        self._rounding = ROUNDING[rank.job.precision]
        self._plain = PlainModel(rank.model_folder, rank.config)

    def engine(self) -> Finding:
        template = f"{self._engine.name}: its log-probs differ from a plain model's by {{}}"
        finding = within(self._mismatch(self._plain), self._rounding.guard_gap, template)
        fell_back = self._rank.config.system.engine == "auto" and self._engine.name != "vllm"
        if finding.status == "passed" and fell_back and self._rank.job.device.type != "cpu":
            return found(
                "warning", finding.message, "vLLM is not installed for this device, so generation will be slow."
            )
        return finding

    def sampling(self) -> Finding:
        """Test the first token's distribution. The model's top-k and top-p settings must have no effect."""
        temperature = 1.5
        completions = self._sample(SHORT_PROMPT, DRAWS, 1, temperature)
        counts = Counter(completion.token_ids[0] for completion in completions)
        probabilities, ids = (self._plain.next_logits(SHORT_PROMPT) / temperature).softmax(-1).sort()
        bins = (
            ((probabilities.cumsum(0) - probabilities) * BINS).long().clamp(max=BINS - 1)
        )  # of about equal probability
        expected = bins.bincount(DRAWS * probabilities)
        observed = bins.bincount(torch.tensor([float(counts[token]) for token in ids.tolist()]))
        chi_squared = ((observed - expected).square() / expected.clamp(min=1)).sum().item()
        return within(
            chi_squared, CHI_SQUARED_LIMIT, f"Against the whole distribution, {DRAWS} draws have a χ² of {{}}"
        )

    def seeds(self) -> Finding:
        requests = [Request(SHORT_PROMPT, seed, 1.0, 2) for seed in range(32)]
        first = [tuple(completion.token_ids) for completion in self._engine.generate(requests)]
        other_batch = [*requests[::-1], Request(LONG_PROMPT, 0, 1.0, 1)]
        again = [tuple(completion.token_ids) for completion in self._engine.generate(other_batch)][-2::-1]
        repeated = sum(before == after for before, after in zip(first, again, strict=True))
        needed = 32 if self._rank.job.precision == "fp32" else 16  # bfloat16 rounds differently in another batch
        message = (
            f"32 seeds gave {len(set(first))} different completions, and {repeated} gave the same in another batch."
        )
        return passed_if(len(set(first)) > 16 and repeated >= needed, message)

    def sampling_rule(self) -> Finding:
        if follows_sampling_rule(self._engine.generate, len(self._plain.next_logits(SHORT_PROMPT)), len(LONG_PROMPT)):
            return found("passed", "Its draws follow the sampling rule, so `replay` can confirm every token.")
        return found(
            "warning",
            "Its draws do not follow the sampling rule, so `replay` can judge them only by statistics.",
            "Runs are valid as they are. reasoning_grpo/algorithm/sampling.py has the rule.",
        )

    def stop_tokens(self) -> Finding:
        # Many prompts, since after any single one a stop token may be too rare to show.
        prompts = ([1, 4 + seed % 17, 4 + seed // 17 % 17] for seed in range(DRAWS))
        completions = self._engine.generate([Request(prompt, seed, 2.0, 2) for seed, prompt in enumerate(prompts)])
        for completion in completions:
            ids, stopped = completion.token_ids, completion.token_ids[-1] in self._stop_ids
            has_its_length = len(ids) <= 2 if stopped else len(ids) == 2
            if completion.finished != stopped or not has_its_length or self._stop_ids.intersection(ids[:-1]):
                return found("failed", f"With 2 tokens allowed, it gave {ids} and finished={completion.finished}.")
        finished = [completion.token_ids for completion in completions if completion.finished]
        endings = {(ids[-1], len(ids)) for ids in finished}
        covers_all = {stop for stop, _ in endings} == self._stop_ids and {length for _, length in endings} == {1, 2}
        return passed_if(
            covers_all, f"Completions ended at {len({stop for stop, _ in endings})} of {len(self._stop_ids)} stop ids."
        )

    def greedy(self) -> Finding:
        shortfalls = []
        for prompt in PROMPTS:
            (completion,) = self._sample(prompt, 1, 8, 0.0)
            for place, token in enumerate(completion.token_ids):
                logits = self._plain.next_logits(prompt + completion.token_ids[:place])
                shortfalls.append((logits.max() - logits[token]).item())
        return within(max(shortfalls), self._rounding.near_tie, "At temperature 0, a token trails the best by {} nats")

    def episodes(self) -> Finding:
        config, job = changed(self._rank.config, EPISODES), self._rank.job
        environment = FixedEnvironment(config, self._rank.model_folder, sorted(self._stop_ids))
        worker = RolloutWorker(config, self._engine, environment, job.dtype, len(self._plain.next_logits(SHORT_PROMPT)))
        samples = [
            Sample(prompt, Completion([], [], finished=False), id=SampleId(1, group, candidate))
            for group, prompt in enumerate([LONG_PROMPT[:70], *PROMPTS[1:]])
            for candidate in range(4)
        ]
        worker.generate(samples, TEMPERATURE, config.rollout.max_new_tokens)
        mismatch = self._plain.mismatch([(turn.prompt_ids, turn.completion) for turn in turns_of(samples)], TEMPERATURE)
        way = "in a session" if continues_episodes(self._engine) else "each from a new `generate`"
        template = f"Over three turns, {way}, it differs from a plain model by {{}}"
        return within(mismatch, self._rounding.guard_gap, template)

    def new_weights(self) -> Finding:
        """Change every tensor while the long prompt is in the engine's prefix cache."""
        other, noise = PlainModel(self._rank.model_folder, self._rank.config), torch.Generator().manual_seed(0)
        other.load(
            {name: old * (0.5 + torch.rand(old.shape, generator=noise)) for name, old in other.weights().items()}
        )
        self._mismatch(self._plain)
        findings = []
        for weights in (other, self._plain):
            self._load(weights)
            template = "With new weights, it differs from a plain model by {}"
            findings.append(within(self._mismatch(weights), self._rounding.guard_gap, template))
        return worst(findings)

    def sleep_and_wake(self) -> Finding:
        if self._rank.config.system.rollout_ranks or not self._rank.layout.engine.sleeps:
            return found("passed", "In this layout the engine never sleeps.")
        for _ in range(2):
            self._engine.sleep()
            self._load(self._plain)
        template = "After two sleeps, it differs from a plain model by {}"
        return within(self._mismatch(self._plain), self._rounding.guard_gap, template)

    def _sample(self, prompt: list[int], count: int, length: int, temperature: float) -> list[Completion]:
        return self._engine.generate([Request(prompt, seed, temperature, length) for seed in range(count)])

    def _mismatch(self, plain: PlainModel) -> float:
        prompts = PROMPTS * 4
        requests = [Request(prompt, seed, TEMPERATURE, 4 + seed % 5) for seed, prompt in enumerate(prompts)]
        return plain.mismatch(list(zip(prompts, self._engine.generate(requests), strict=True)), TEMPERATURE)

    def _load(self, plain: PlainModel) -> None:
        job, layout = self._rank.job, self._rank.layout.engine
        takes_own = EngineExtras.of(self._engine).takes_own_experts
        tensors = checkpoint_tensors(
            plain.model, lambda count: layout.own_experts(job.rank, count) if takes_own else range(count)
        )
        buffers = dict(plain.model.named_buffers())  # these keep their precision
        self._engine.load_weights(
            (name, tensor.to(job.device, tensor.dtype if name in buffers else job.dtype))
            for name, tensor in tensors.items()
        )
