"""`grade`: print the verifier's verdict on each completion in a file."""

import json
import sys
from collections import Counter
from typing import NamedTuple, get_args

from reasoning_grpo.data import columns
from reasoning_grpo.data.golds import final_answer
from reasoning_grpo.data.sources import open_table
from reasoning_grpo.errors import BadInput
from reasoning_grpo.records import Verdict
from reasoning_grpo.verifier import CONTRACT_VERSION
from reasoning_grpo.verifier.extraction import Extraction
from reasoning_grpo.verifier.grading import Verifier

COMPLETION_NAMES = ("completion", "response", "generated_solution")
FIX = "Each row needs an answer and a completion."


class _Case(NamedTuple):
    place: str
    extraction: str
    gold: str
    completion: str


def grade(source: str, extraction: Extraction | None) -> int:
    """`extraction` overrides the rows' `extract` column."""
    cases = _read_cases(source, extraction)
    verdicts: dict[_Case, Verdict] = {}
    with Verifier() as verifier:
        for method in get_args(Extraction):
            batch = [case for case in cases if case.extraction == method]
            graded = verifier.grade([(case.gold, case.completion) for case in batch], method)
            verdicts.update(zip(batch, graded, strict=True))
    for case in cases:
        print(json.dumps({"correct": verdicts[case] is Verdict.CORRECT}))
        if verdicts[case] in (Verdict.TIMEOUT, Verdict.FAULT):
            print(f"{case.place}: {verdicts[case]}", file=sys.stderr)
    counts = Counter(verdicts[case] for case in cases)
    summary = ", ".join(f"{counts[verdict]} {verdict}" for verdict in Verdict if verdict is not Verdict.TRUNCATED)
    print(f"{summary} (grading contract {CONTRACT_VERSION})", file=sys.stderr)
    return 0


def _read_cases(source: str, extraction: Extraction | None) -> list[_Case]:
    names, rows = open_table(source)
    answer, completion = (
        columns.find_column(names, columns.matching_columns(names, usual[:1]) or usual, source, FIX)
        for usual in (columns.ANSWER_NAMES, COMPLETION_NAMES)
    )
    extract = next(iter(columns.matching_columns(names, ["extract"])), "extract")
    cases = []
    for place, row in rows:
        gold = final_answer(columns.answer_text(row, place, answer))
        if not gold or completion not in row:
            raise BadInput(f"{place}: {completion if gold else answer} is missing. {FIX}")
        method = extraction or columns.cell_text(row.get(extract), place, extract).casefold() or "boxed"
        if method not in get_args(Extraction):
            raise BadInput(f"{place}: extract must be boxed or last_number, not {method!r}.")
        cases.append(_Case(place, method, gold, columns.cell_text(row[completion], place, completion)))
    return cases
