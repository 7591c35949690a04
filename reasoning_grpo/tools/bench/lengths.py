"""The lengths of the prompts and completions that `bench` generates, and whose cost `plan` estimates."""

import math
import random

from reasoning_grpo.algorithm.seeds import derive_seed
from reasoning_grpo.config import Config
from reasoning_grpo.config.definitions import shipped_benchmark
from reasoning_grpo.config.rules import RULES_VERSION
from reasoning_grpo.errors import BadInput


def prompt_length(config: Config) -> int:
    return min(config.bench.prompt_tokens, config.data.max_prompt_tokens)


def completion_length(config: Config, problem_id: str, seed: int) -> int:
    """Take a log-normal length, and add the replies. Under bench.problem_spread, each problem has its own median."""
    bench, longest = config.bench, config.rollout.max_new_tokens
    centre = math.log(bench.median_tokens or longest / 2)
    if bench.problem_spread:
        hardness = random.Random(derive_seed(config.seed or 0, "hardness", problem_id))
        centre += hardness.normalvariate(0, bench.problem_spread)
    length = random.Random(derive_seed(seed, "length")).lognormvariate(centre, bench.spread)
    replies = (bench.turns - 1) * bench.reply_tokens
    return min(max(round(length), bench.min_tokens, bench.turns) + replies, longest)


def require_possible_lengths(config: Config) -> None:
    """Refuse lengths that the user set above the limit. A benchmark's own are only cut to it."""
    longest, shipped = config.rollout.max_new_tokens, shipped_benchmark(config.benchmark, RULES_VERSION)
    for key in ("bench.min_tokens", "bench.median_tokens"):
        if (tokens := config.value(key) or 0) > longest and not (shipped and shipped.value(key) == tokens):
            raise BadInput(f"{key} ({tokens}) is above rollout.max_new_tokens ({longest}). Change one of them.")
    turns, reply_tokens = config.bench.turns, config.bench.reply_tokens
    if (needed := turns + (turns - 1) * reply_tokens) > longest:
        raise BadInput(
            f"bench.turns={turns} with bench.reply_tokens={reply_tokens} needs {needed} tokens or more, and replies "
            f"count toward rollout.max_new_tokens ({longest}). Change one of them."
        )
