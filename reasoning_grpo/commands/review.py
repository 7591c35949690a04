"""`review`, `package`, `check` and `audit`. None imports torch unless it replays, and `check` imports no verifier."""

import json
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from reasoning_grpo.config.loading import read_changes
from reasoning_grpo.errors import BadInput
from reasoning_grpo.files import file_sha256
from reasoning_grpo.tools.display import table_text
from reasoning_grpo.tools.findings import CheckResult, TestRow, brief, printable
from reasoning_grpo.tools.review.rules.check import check_sets
from reasoning_grpo.tools.review.run_sets import find_run_sets
from reasoning_grpo.tools.review.scoring.references import References

if TYPE_CHECKING:
    from reasoning_grpo.tools.review.confirmation import Options


def review(
    arguments: Sequence[str],
    output: Path | None,
    replay: bool,
    steps: int | None,
    weights: Path | None,
    reward: str | None,
    rcp_file: Path | None,
    as_json: bool,
) -> int:
    overrides = [argument for argument in arguments if "=" in argument and not os.path.lexists(argument)]
    if not (paths := [Path(argument) for argument in arguments if argument not in overrides]):
        raise BadInput("There is nothing to review.", "Give a package, a submission or a run's folder.")
    changes = read_changes(overrides)
    if steps and not replay:
        raise BadInput("--steps says how far to replay.", "Add --replay.")
    if weights and not weights.is_dir():
        raise BadInput(f"--weights: {weights} is no folder.", "Give one that holds the runs' passing_weights folders.")
    if changes.keys() - {"environment.name"} and not (replay or weights):
        raise BadInput("System keys say where to replay.", "Add --replay or --weights, or give only the submission.")
    if changes.get("system.nodes", 1) != 1 or "output_dir" in changes:
        raise BadInput("`review` replays on one node, in temporary folders.", "For more, use `replay` on each run.")
    from reasoning_grpo.tools.review.confirmation import Options
    from reasoning_grpo.tools.review.replay.claims import ReplayOptions
    from reasoning_grpo.tools.review.round import review_one

    references = References.read(rcp_file) if rcp_file else None
    options = Options(replay, ReplayOptions(overrides, steps, reward=reward), references, weights)
    if output or len(paths) > 1:
        return _review_round(paths, options, output, as_json)
    tests = review_one(paths[0], options)
    passed = all(test["status"] != "failed" for test in tests)
    print(json.dumps({"passed": passed, "tests": tests}) if as_json else describe_review(tests))
    return 0 if passed else 1


def _review_round(paths: Sequence[Path], options: "Options", output: Path | None, as_json: bool) -> int:
    from reasoning_grpo.tools.report import site
    from reasoning_grpo.tools.review.round import review_round

    if output:
        site.require_site_folder(output, paths)
    reviewed = review_round(paths, options)
    rows, failed = list(map(site.result_row, reviewed.results)), sum(not result.passed for result in reviewed.results)
    if output:
        site.write_site(reviewed.results, output)
    if as_json:
        print(json.dumps({"passed": not failed, "tests": reviewed.tests, "results": rows}))
    else:
        print(_describe_round(rows))
        print(f"\nReview: {'FAILED' if failed else 'PASSED'}. {len(rows) - failed} of {len(rows)} results passed.")
        if output:
            print(f"Site: {output / site.INDEX}\nTable: {output / site.TABLE}")
    return 1 if failed else 0


def _describe_round(rows: Sequence[dict[str, Any]]) -> str:
    cells = [
        [
            row["review"],
            row["rank"] or "–",
            f"{row['benchmark']} ({row['division']})" if row["benchmark"] else "–",
            row["submitter"] or "–",
            row["system"] or "–",
            f"{row['minutes']:.2f}" if row["minutes"] else "–",
            row["package"],
            row["reason"],
        ]
        for row in rows
    ]
    return table_text(cells, ["Review", "Rank", "Benchmark", "Submitter", "System", "Minutes", "Package", "Reason"])


def describe_review(tests: Sequence[TestRow]) -> str:
    """Format one row per test, and the verdict. A finding that several runs share is shown once."""
    rows, shown = [], set[str]()
    for test in tests:
        detail = f": {brief(test)}" if test["detail"] else ""
        rows.append([test["status"], test["test"], printable(test["subject"] + detail)])
        for finding in test["findings"]:
            if finding != test["detail"] and (text := finding.partition(": ")[2]) not in shown:
                rows.append(["", "", brief(test, finding)])
                shown.add(text)
    counts = Counter(test["status"] for test in tests)
    verdict = "FAILED" if counts["failed"] else "PASSED"
    totals = f"{counts['passed']} tests passed, {counts['failed']} failed, {counts['skipped']} skipped"
    return f"{table_text(rows)}\n\nReview: {verdict}. {totals}."


def package(root: Path, output: Path | None, with_weights: bool = False, no_secrets: Sequence[str] = ()) -> int:
    from reasoning_grpo.tools.review.confirmation import Options
    from reasoning_grpo.tools.review.packages.archive import files_to_package, write_package
    from reasoning_grpo.tools.review.verdicts import review_results

    output = output or Path(f"{root.resolve().name}.tar.gz")
    if output.exists() or not output.name.endswith((".tar.gz", ".tgz")) or not output.parent.is_dir():
        raise BadInput(f"--output: {output} exists already, or is no .tar.gz file in a folder. Choose a new file.")
    contents = files_to_package(root, with_weights, no_secrets)  # first, so that no finding can print a secret
    results = list(review_results(root, Options(runs_the_model=with_weights, for_package=True)))
    print(describe_review([result.as_row() for result in results]))
    if not all(result.passed for result in results):
        print("No package was written.")
        return 1
    write_package(root, contents, output)
    for path in contents.left_out:
        print(f"Left out: {printable(path.relative_to(root))}{'/' if path.is_dir() else ''}")
    print(
        f"Wrote {output}, with {len(contents.files)} files under {contents.top}/. Its SHA-256 is {file_sha256(output)}."
    )
    return 0


def check(paths: Sequence[Path], as_json: bool) -> int:
    return _print_results("Check", check_sets(find_run_sets(paths)), as_json)


def audit(paths: Sequence[Path], as_json: bool, reward: str | None = None, environment: str | None = None) -> int:
    from reasoning_grpo.tools.review.audit.run_audit import audit_runs

    return _print_results("Audit", audit_runs(paths, reward, environment), as_json)


def _print_results(title: str, results: list[CheckResult], as_json: bool) -> int:
    failed = sum(not result.passed for result in results)
    if as_json:
        print(json.dumps({"passed": not failed, "results": [result.as_json() for result in results]}))
    else:
        print(*(f"{printable(result.path)}\n{result.describe(title)}" for result in results), sep="\n")
        if len(results) > 1:
            print(f"\nFAILED: {failed} of {len(results)}" if failed else f"\nPASSED: all {len(results)}")
    return 1 if failed else 0
