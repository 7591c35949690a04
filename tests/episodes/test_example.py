"""examples/calculator.py, in both of its forms."""

from reasoning_grpo.config import load_config
from tests.episodes.chat import call
from tests.processes import ROOT


def test_the_tools_calculate_and_grant_one_more_try(stage):
    right, wrong = call("submit", answer="7"), call("submit", answer="8")
    first, second, third = stage(None, "environment.name=examples.calculator:Calculator").play(
        [call("calculate", expression="(1 - -20) / 3"), right, "Seven."],
        [call("calculate", expression="__import__('os')"), wrong, right, "Seven."],
        [wrong, wrong, right, "Seven."],
    )
    assert (first.turns[0].replies, second.turns[0].errors) == (["7"], 1)
    assert [sample.reward for sample in (first, second, third)] == [1, 0.5, 0]


def test_in_plain_text_the_calculator_helps_with_the_second_try(stage):
    name = load_config(str(ROOT / "examples" / "calculator.yaml")).environment.name
    first, second, never = stage(None, f"environment.name={name}", template="smollm2").play(
        ["3 + 4 = 7"], ["3 + 4 = 8", "7"], ["1 / 0 = 2", "No idea."]
    )
    assert second.turns[0].replies == ["The calculator says 3 + 4 = 7. That is wrong. Try again."]
    assert [sample.reward for sample in (first, second, never)] == [1, 0.5, 0]
