"""`review`, `check` and `audit`. None imports torch unless it replays, and `check` imports no verifier."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from reasoning_grpo.config.loading import read_changes
from reasoning_grpo.errors import BadInput
from reasoning_grpo.tools.findings import CheckResult, printable, worst
from reasoning_grpo.tools.review.check import check_sets
from reasoning_grpo.tools.review.references import References
from reasoning_grpo.tools.review.run_sets import find_run_sets
from reasoning_grpo.tools.tables import table_text


def review(
    path: Path,
    overrides: Sequence[str],
    replay: bool,
    steps: int | None,
    weights: Path | None,
    reward: str | None,
    rcp_file: Path | None,
    as_json: bool,
) -> int:
    changes = read_changes(overrides)
    if steps and not replay:
        raise BadInput("--steps says how far to replay.", "Add --replay.")
    if weights and not weights.is_dir():
        raise BadInput(f"--weights: {weights} is no folder.", "Give one that holds the runs' passing_weights folders.")
    if changes and not (replay or weights):
        raise BadInput("System keys say where to replay.", "Add --replay or --weights, or give only the submission.")
    if changes.get("system.nodes", 1) != 1 or "output_dir" in changes:
        raise BadInput("`review` replays on one node, in temporary folders.", "For more, use `replay` on each run.")
    from reasoning_grpo.tools.review.review import Options, review_results

    references = References.read(rcp_file) if rcp_file else None
    results = list(review_results(path, Options(replay, overrides, reward, references, steps, weights)))
    passed = all(result.passed for result in results)
    if as_json:
        print(json.dumps({"passed": passed, "tests": list(map(_test_fields, results))}))
    else:
        print(describe_review(results))
    return 0 if passed else 1


def describe_review(results: Sequence[CheckResult]) -> str:
    """Format one row per test, and the verdict. A finding that several runs share is shown once."""
    tests, rows, shown = list(map(_test_fields, results)), [], set[str]()
    for test in tests:
        detail = f": {test['detail']}" if test["detail"] else ""
        rows.append([test["status"], test["test"], printable(test["subject"] + detail)])
        for finding in test["findings"]:
            if finding != test["detail"] and (text := finding.partition(": ")[2]) not in shown:
                rows.append(["", "", finding])
                shown.add(text)
    counts = Counter(test["status"] for test in tests)
    verdict = "FAILED" if counts["failed"] else "PASSED"
    totals = f"{counts['passed']} tests passed, {counts['failed']} failed, {counts['skipped']} skipped"
    return f"{table_text(rows)}\n\nReview: {verdict}. {totals}."


def _test_fields(result: CheckResult) -> dict[str, Any]:
    status, detail, findings = "passed", result.summary, result.lines()
    if result.failures:
        status, detail = "failed", result.line(result.failures[0])
    elif result.findings and worst(result.findings).status == "skipped":
        status, detail, findings = "skipped", worst(result.findings).message, []
    return {"test": result.test, "subject": str(result.path), "status": status, "detail": detail, "findings": findings}


def check(paths: Sequence[Path], as_json: bool) -> int:
    return _print_results("Check", check_sets(find_run_sets(paths)), as_json)


def audit(paths: Sequence[Path], as_json: bool, reward: str | None = None) -> int:
    from reasoning_grpo.tools.review.audit import audit_runs

    return _print_results("Audit", audit_runs(paths, reward), as_json)


def _print_results(title: str, results: list[CheckResult], as_json: bool) -> int:
    failed = sum(not result.passed for result in results)
    if as_json:
        print(json.dumps({"passed": not failed, "results": [result.as_json() for result in results]}))
    else:
        print(*(f"{printable(result.path)}\n{result.describe(title)}" for result in results), sep="\n")
        if len(results) > 1:
            print(f"\nFAILED: {failed} of {len(results)}" if failed else f"\nPASSED: all {len(results)}")
    return 1 if failed else 0
