"""Measure whether an engine draws its tokens by the rule in algorithm/sampling.py. It needs only the engine."""

import random
from collections.abc import Callable, Sequence

import torch

from reasoning_grpo.algorithm.sampling import sample_tokens
from reasoning_grpo.algorithm.seeds import derive_seed
from reasoning_grpo.records import Completion, Request

Generate = Callable[[Sequence[Request]], list[Completion]]
DRAWS, PROMPT_TOKENS = 48, 3
TEMPERATURE = 2.0  # so that the draws differ
MIN_AGREEMENT = 0.75  # rounding changes a few draws, and other random numbers change most


def follows_sampling_rule(generate: Generate, vocabulary: int, max_length: int) -> bool:
    """Test the first token after a prompt, and that a decoded token is the one that a continuation would get."""
    prompt = random.Random(0).choices(range(vocabulary), k=max(1, min(PROMPT_TOKENS, max_length - 2)))
    seeds = [derive_seed("sampling rule", number) for number in range(DRAWS)]
    completions = generate([Request(prompt, seed, TEMPERATURE, min(2, max_length - len(prompt))) for seed in seeds])

    # The winner over the vocabulary also wins among the tokens that were seen, whose log-probs the engine has given.
    drawn = torch.tensor([completion.token_ids[0] for completion in completions])
    logprobs = torch.full((vocabulary,), -torch.inf)
    logprobs[drawn] = torch.tensor([completion.logprobs[0] for completion in completions])
    expected = sample_tokens(logprobs.expand(DRAWS, -1), torch.tensor(seeds), torch.full([DRAWS], len(prompt) - 1), 1.0)
    is_telling = (drawn != logprobs.argmax()) | (expected != logprobs.argmax())
    if is_telling.sum() < DRAWS / 4 or (drawn == expected)[is_telling].float().mean() < MIN_AGREEMENT:
        return False

    pairs = [(seed, made.token_ids) for seed, made in zip(seeds, completions, strict=True) if len(made.token_ids) == 2]
    continued = generate([Request([*prompt, ids[0]], seed, TEMPERATURE, 1) for seed, ids in pairs])
    agreeing = sum(again.token_ids[0] == ids[1] for again, (_, ids) in zip(continued, pairs, strict=True))
    return agreeing >= MIN_AGREEMENT * len(pairs)
