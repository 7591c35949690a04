"""Time our verifier on numeric answers, against math-verify alone. The last line is JSON."""

import json
import random
import time

import math_verify

from reasoning_grpo.records import Verdict
from reasoning_grpo.verifier.grading import Verifier

FORMS = ("{}", "{:,}", "{}.50", "-{}", r"\${}", r"\frac{{{}}}{{7}}", r"{} \text{{ cm}}")
WORKING = r"First, $12 \times 4 = 48$, and half of that is $\frac{48}{2} = 24$. " * 8


def main(count: int = 2000) -> None:
    rng = random.Random(0)
    cases, labels = [], []
    for _ in range(count):
        form, value, error = rng.choice(FORMS), rng.randrange(1, 100_000), rng.randrange(2)
        cases.append((form.format(value), rf"{WORKING}So it is $\boxed{{{form.format(value + error)}}}$."))
        labels.append(not error)

    def alone(gold: str, completion: str) -> bool:
        return math_verify.verify(math_verify.parse(rf"\boxed{{{gold}}}"), math_verify.parse(completion))

    alone(*cases[0])  # loads its parser
    start = time.perf_counter()
    theirs = [alone(*case) for case in cases]
    middle = time.perf_counter()
    with Verifier() as verifier:
        ours = [verdict is Verdict.CORRECT for verdict in verifier.grade(cases, "boxed")]
    end = time.perf_counter()

    result = {"speedup": (middle - start) / (end - middle)}
    for name, seconds, verdicts in (("ours", end - middle, ours), ("math_verify", middle - start, theirs)):
        result[f"{name}_microseconds"] = seconds / count * 1e6
        result[f"{name}_errors"] = sum(verdict != label for verdict, label in zip(verdicts, labels, strict=True))
    print(json.dumps(result))


if __name__ == "__main__":
    main()
