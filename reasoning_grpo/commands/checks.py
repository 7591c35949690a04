"""`check`, `audit`, `rcp` and `report`. None imports torch, and each imports only what it uses."""

import json
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, stdev

from reasoning_grpo.errors import BadInput
from reasoning_grpo.files import write_whole
from reasoning_grpo.runtime.output.folder import RunFolder
from reasoning_grpo.tools.calibrate.targets import require_accuracy
from reasoning_grpo.tools.findings import CheckResult, printable
from reasoning_grpo.tools.review.check import check_set
from reasoning_grpo.tools.review.references import References
from reasoning_grpo.tools.review.run_sets import RunSet, find_run_sets


def check(paths: Sequence[Path], as_json: bool) -> int:
    return _print_results("Check", [result for runs in find_run_sets(paths) for result in check_set(runs)], as_json)


def audit(paths: Sequence[Path], as_json: bool, reward: str | None = None) -> int:
    from reasoning_grpo.tools.review.audit import audit_run
    from reasoning_grpo.tools.review.regrading import AUDIT_SECONDS
    from reasoning_grpo.verifier.grading import Verifier
    from reasoning_grpo.verifier.rewards import import_reward

    if reward:
        import_reward(reward)
    with Verifier(seconds=AUDIT_SECONDS) as verifier:
        results = [audit_run(log, verifier, reward) for runs in find_run_sets(paths) for log in runs.logs]
    return _print_results("Audit", results, as_json)


def rcp(paths: Sequence[Path], output: Path, target: float | None, as_json: bool) -> int:
    if output.exists() or output.suffix != ".json":
        raise BadInput(f"--output: {output} already exists, or does not end in .json. Choose a new file.")
    require_accuracy(target)
    return write_references(find_run_sets(paths), output, target, as_json)


def write_references(
    sets: Sequence[RunSet], output: Path, target: float | None, as_json: bool, first_samples: int = 0
) -> int:
    from reasoning_grpo.tools.calibrate.references import build_references
    from reasoning_grpo.tools.report.page import write_report

    references, findings = build_references([log for runs in sets for log in runs.logs], target, first_samples)
    curves, result = output.with_suffix(".html"), CheckResult(output, findings)
    write_report(sets, curves, references, target)
    if references:
        write_whole(output, references.model_dump_json(indent=1) + "\n")
    samples = {point.global_batch_size: point.samples_to_converge for point in references.points} if references else {}
    points = [
        {"global_batch_size": size, "samples": runs, "mean": fmean(runs), "variation": stdev(runs) / fmean(runs)}
        for size, runs in samples.items()
    ]
    if as_json:
        print(json.dumps(result.as_json() | {"curves": str(curves), "points": points}))
    else:
        line = "Batch {global_batch_size}: {samples} samples; mean {mean:.0f}, coefficient of variation {variation:.1%}"
        written = f"Wrote {output}" if references else "No RCP file was written."
        print(
            *(line.format(**point) for point in points), result.describe("Runs"), f"Curves: {curves}", written, sep="\n"
        )
    return 0 if references else 1


def report(paths: Sequence[Path], output: Path | None, rcp_file: Path | None, as_json: bool) -> int:
    from reasoning_grpo.tools.report.page import write_report

    sets = find_run_sets(paths)
    if output is None:
        is_one_run = len(paths) == 1 and RunFolder(paths[0]).log.exists()
        output = RunFolder(paths[0] if is_one_run else Path()).report
    passed = write_report(sets, output, References.read(rcp_file) if rcp_file else None)
    print(json.dumps({"report": str(output), "passed": passed}) if as_json else f"Report: {output}")
    return 0 if all(log.events for runs in sets for log in runs.logs) else 1


def _print_results(title: str, results: list[CheckResult], as_json: bool) -> int:
    failed = sum(not result.passed for result in results)
    if as_json:
        print(json.dumps({"passed": not failed, "results": [result.as_json() for result in results]}))
    else:
        print(*(f"{printable(result.path)}\n{result.describe(title)}" for result in results), sep="\n")
        if len(results) > 1:
            print(f"\nFAILED: {failed} of {len(results)}" if failed else f"\nPASSED: all {len(results)}")
    return 1 if failed else 0
