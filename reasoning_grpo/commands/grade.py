"""`grade`: print the verifier's verdict on each completion in a file."""

import json
import sys
from collections import Counter

from reasoning_grpo.records import Verdict
from reasoning_grpo.tools.grade import grade_file
from reasoning_grpo.verifier import CONTRACT_VERSION
from reasoning_grpo.verifier.extraction import Extraction


def grade(source: str, extraction: Extraction | None) -> int:
    graded = grade_file(source, extraction)
    for place, verdict in graded:
        print(json.dumps({"correct": verdict is Verdict.CORRECT}))
        if verdict in (Verdict.TIMEOUT, Verdict.FAULT):
            print(f"{place}: {verdict}", file=sys.stderr)
    counts = Counter(verdict for _, verdict in graded)
    summary = ", ".join(f"{counts[verdict]} {verdict}" for verdict in Verdict if verdict is not Verdict.TRUNCATED)
    print(f"{summary} (grading contract {CONTRACT_VERSION})", file=sys.stderr)
    return 0
