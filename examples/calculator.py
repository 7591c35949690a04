"""An environment with a calculator, and a checker that grants a second try.

./run_and_time.sh examples/calculator.yaml

`Calculator` is in TRL's shape, for a model whose chat template has tools. `TextCalculator` serves any other model.
"""

import ast
import operator
import re
from fractions import Fraction
from typing import Any

OPERATIONS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
REWARDS = [1.0, 0.5]  # for a right answer, by try


class Calculator:
    """Each public method but `reset` and `get_reward` is a tool. The model reads its docstring."""

    def reset(self, answer: str, **row: Any) -> None:
        self._answer, self._tries, self._reward = answer, 0, 0.0

    def calculate(self, expression: str) -> str:
        """Work out an arithmetic expression.

        Args:
            expression: Numbers with + - * / and brackets, such as (12 + 30) * 2.
        """
        return str(_value(ast.parse(expression.strip()[:200], mode="eval").body))

    def submit(self, answer: str) -> str:
        """Hand in the answer. If it is wrong, there is one more try.

        Args:
            answer: The number alone.
        """
        if self._is_over():
            return "The task is over."
        self._tries += 1
        if str(answer).strip() == self._answer:
            self._reward = REWARDS[self._tries - 1]
            return "That is right."
        return "That is wrong." if self._is_over() else "That is wrong. Try again."

    def get_reward(self) -> float:
        return self._reward

    def _is_over(self) -> bool:
        return self._reward > 0 or self._tries == len(REWARDS)


class TextCalculator(Calculator):
    """With `respond`, there are no tools. A turn's last number is its answer, and its last sum is calculated."""

    def respond(self, text: str) -> str | None:
        numbers, sums = re.findall(r"\d+", text), re.findall(r"\d+(?: *[-+*/] *\d+)+", text)
        verdict = self.submit(numbers[-1] if numbers else "")
        if self._is_over():
            return None
        try:
            return f"The calculator says {sums[-1]} = {self.calculate(sums[-1])}. {verdict}" if sums else verdict
        except (SyntaxError, ZeroDivisionError):
            return verdict


def _value(node: ast.expr) -> Fraction:
    """Evaluate an arithmetic syntax tree. Never pass a model's text to `eval`."""
    if isinstance(node, ast.Constant) and type(node.value) in (int, float):
        return Fraction(str(node.value))
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        return -_value(node.operand)
    if isinstance(node, ast.BinOp) and type(node.op) in OPERATIONS:
        return OPERATIONS[type(node.op)](_value(node.left), _value(node.right))
    raise ValueError("only numbers with + - * / and brackets are allowed.")
