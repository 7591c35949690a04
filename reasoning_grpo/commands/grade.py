"""`grade`: the benchmark's verifier, for completions from any engine."""

import json
import sys
from collections import Counter
from typing import get_args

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


def grade(source: str, extraction: Extraction | None) -> int:
    cases = _read_cases(source, extraction)  # all of it first, so that a bad row leaves no partial output
    verdicts: dict[int, Verdict] = {}
    with Verifier() as verifier:
        for way in get_args(Extraction):
            chosen = {index: pair for index, (_, own_way, pair) in enumerate(cases) if own_way == way}
            verdicts.update(zip(chosen, verifier.grade(list(chosen.values()), way), strict=True))

    for index, (place, _, _) in enumerate(cases):
        print(json.dumps({"correct": verdicts[index] is Verdict.CORRECT}))
        if verdicts[index] in (Verdict.TIMEOUT, Verdict.FAULT):
            print(f"{place}: {verdicts[index]}", file=sys.stderr)
    counts = Counter(verdicts.values())
    summary = ", ".join(f"{counts[verdict]} {verdict}" for verdict in Verdict if verdict is not Verdict.TRUNCATED)
    print(f"{summary} (grading contract {CONTRACT_VERSION})", file=sys.stderr)
    return 0


def _read_cases(source: str, extraction: Extraction | None) -> list[tuple[str, str, tuple[str, str]]]:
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
        way = extraction or columns.cell_text(row.get(extract), place, extract).casefold() or "boxed"
        if way not in get_args(Extraction):
            raise BadInput(f"{place}: extract must be boxed or last_number, not {way!r}.")
        cases.append((place, way, (gold, columns.cell_text(row[completion], place, completion))))
    return cases
