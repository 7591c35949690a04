"""Respelling an answer keeps its verdicts."""

import random
import re

import pytest

from reasoning_grpo.records import Verdict
from reasoning_grpo.verifier import expressions
from reasoning_grpo.verifier.symbols import one_spelling
from tests.miniature import read_rows
from tests.verifier.test_contract import one_change_away

RAISED = str.maketrans("0123456789-", "⁰¹²³⁴⁵⁶⁷⁸⁹⁻")
SYMBOLS = {"pi": "π", "infty": "∞", "cup": "∪", "pm": "±", "le": "⩽", "theta": "θ", "in": "∈", "cdot": "·"}


def swap(pattern, replacement):
    return lambda gold: re.sub(pattern, replacement, gold)


def named(name):
    return lambda gold: gold if re.search(r"[=,<>&]|\\(in|pm|text)\b", gold) else f"{name}={gold}"


RESPELLINGS = {
    "spaces around scripts": swap(r"[_^]", r" \g<0> "),
    "spaces around braces": swap(r"(?<!\\)[{}]", r" \g<0> "),
    "over": swap(r"\\frac\{([^{}]*)\}\{([^{}]*)\}", r"{\1 \\over \2}"),
    "named brackets": swap(r"\\\{|\\\}", lambda brace: r"\lbrace " if "{" in brace[0] else r"\rbrace "),
    "named square brackets": swap(r"(?<!sqrt)\[(.*)\]", r"\\lbrack \1\\rbrack "),
    "a font": lambda gold: rf"\mathsf{{{gold}}}",
    "a size": lambda gold: rf"\Large {gold}",
    "upright variables": swap(r"(?<![\\A-Za-z{^_])[xyzab](?![A-Za-z])", r"\\mathrm{\g<0>}"),
    "Unicode symbols": swap(rf"\\({'|'.join(SYMBOLS)})(?![a-z])", lambda command: SYMBOLS[command[1]]),
    "raised digits": swap(r"\^(?:\{(-?\d+)\}|(\d))", lambda power: (power[1] or power[2]).translate(RAISED)),
    "Unicode fractions": lambda gold: gold.replace(r"\frac{1}{3}", "⅓").replace(r"\frac{3}{5}", "⅗"),
    "full-width punctuation": swap(r"(?<!\\)[(),+=:]", lambda sign: chr(ord(sign[0]) + 0xFEE0)),
    "a Greek name": named(r"\omega"),
    "a name with an index": named(r"v_{\text{max}}"),
    "round exponents": swap(r"\^(?:\{(-?\d+)\}|(\d))", r"^(\1\2)"),
}


@pytest.fixture(scope="module")
def golds(shared_data):
    rows = read_rows(shared_data / "math500_test.jsonl") + read_rows(shared_data / "openmathinstruct2_sample.jsonl")
    return sorted({row.get("answer") or row["expected_answer"] for row in rows} - {"0"})


@pytest.mark.shared_data
@pytest.mark.parametrize("kind", RESPELLINGS)
def test_a_respelled_public_gold_keeps_its_verdicts(verifier, golds, kind):
    respell, noise = RESPELLINGS[kind], random.Random(kind)
    changed = [gold for gold in golds if respell(gold) != gold]
    assert changed
    cases = {}
    for gold in noise.sample(changed, min(len(changed), 60)):
        wrong = noise.choice(list(one_change_away(gold)))
        cases |= dict.fromkeys([(gold, respell(gold)), (respell(gold), gold)], Verdict.CORRECT)
        cases |= dict.fromkeys([(gold, respell(wrong)), (respell(gold), wrong)], Verdict.WRONG)
    verdicts = verifier.grade([(gold, rf"\boxed{{{answer}}}") for gold, answer in cases], "boxed")
    assert [case for case, verdict in zip(cases, verdicts, strict=True) if verdict is not cases[case]] == []


def test_contract_2_knows_none_of_these_spellings(verifier):
    cases = [("2/3", r"\boxed{⅔}"), ("17", r"\boxed{\mathsf{17}}"), ("81", r"\boxed{3^(4)}")]
    assert verifier.grade(cases, "boxed", contract=2) == ["wrong"] * 3
    assert verifier.grade(cases, "boxed") == ["correct"] * 3


def test_the_table_renames_nothing_that_the_algebra_knows():
    names = (
        f"{expressions.GREEK} {expressions._FUNCTIONS} {expressions._OPERATORS} cup in pm circ times overline".split()
    )
    assert [name for name in names if one_spelling(f"\\{name}") != f"\\{name}"] == ["varphi"]
