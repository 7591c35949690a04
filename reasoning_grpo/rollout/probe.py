"""A few short answers from an engine's newest weights, for the guard.

Under lag, a step's own answers come from weights that the trainer no longer has.
"""

from reasoning_grpo.algorithm.seeds import derive_seed
from reasoning_grpo.config import Config
from reasoning_grpo.records import Problem, Request
from reasoning_grpo.rollout.environment import Environment

# Rounding acts on a real prompt as it does on a step's answers, so one limit serves both.
PROBLEM = Problem("probe", "A train covers 180 km in 2.5 hours. How long does it need for 252 km?", "")
# The prompt's last tokens, the answers, and the tokens of each. In fp32 any token shows a fault. In bfloat16 a few
# tokens can pass the guard's limit by rounding alone, so the mean needs many.
SIZES = {"fp32": (2, 4, 1), "bfloat16": (256, 16, 16)}


def probe_requests(config: Config, environment: Environment, step: int, precision: str) -> list[Request]:
    prompt_tokens, answers, answer_tokens = SIZES[precision]
    prompt = environment.prompt_ids(PROBLEM)[-min(prompt_tokens, config.data.max_prompt_tokens) :]
    length = min(answer_tokens, config.rollout.max_new_tokens)
    return [
        Request(prompt, derive_seed(config.seed or 0, "probe", step, number), config.rollout.temperature, length)
        for number in range(answers)
    ]
