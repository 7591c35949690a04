"""Countdown: reach a target from given numbers. Many expressions are right, so it needs a custom reward.

python -m examples.countdown > countdown.jsonl
./run_and_time.sh examples/countdown.yaml
"""

import ast
import json
import operator
import random
from fractions import Fraction
from typing import Any

from reasoning_grpo.verifier.extraction import last_box

OPERATIONS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


def reward(completion: str, problem: dict[str, Any]) -> float:
    """Return 1 for reaching the target with each number used once, 0.1 for other boxed arithmetic, or else 0."""
    text = (last_box(completion) or "").partition("=")[0].replace("\\times", "*").replace("\\div", "/")
    used: list[int] = []
    try:
        value = _value(ast.parse(text.strip()[:200], mode="eval").body, used)
    except (SyntaxError, ValueError, ZeroDivisionError):
        return 0.0
    return 1.0 if value == problem["target"] and sorted(used) == sorted(problem["numbers"]) else 0.1


def _value(node: ast.expr, used: list[int]) -> Fraction:
    """Evaluate an arithmetic syntax tree, and list its numbers in `used`. Never pass a model's text to `eval`."""
    if isinstance(node, ast.Constant) and type(node.value) is int:
        used.append(node.value)
        return Fraction(node.value)
    if isinstance(node, ast.BinOp) and type(node.op) in OPERATIONS:
        return OPERATIONS[type(node.op)](_value(node.left, used), _value(node.right, used))
    raise ValueError("not arithmetic")


def make_problem(seed: int) -> dict[str, Any]:
    generator = random.Random(seed)
    a, b, c = generator.sample(range(1, 25), 3)
    numbers, target = sorted([a, b, c]), generator.choice([a + b + c, a * b + c, abs(a * b - c), abs(a + b - c)])
    return {"question": f"Make {target} from {numbers}.", "numbers": numbers, "target": target}


if __name__ == "__main__":
    print(*(json.dumps(make_problem(seed)) for seed in range(3000)), sep="\n")
