"""Conclude a run: record its energy, check its log, print its result and write its report."""

import sys
from dataclasses import replace

from reasoning_grpo.runtime.launch.resuming import last_step
from reasoning_grpo.runtime.output.folder import RunFolder
from reasoning_grpo.runtime.output.log import Log
from reasoning_grpo.tools.review.rules.check import check_log
from reasoning_grpo.tools.review.run_sets import RunSet
from reasoning_grpo.tools.submit.energy import record_energy


def conclude(log: Log, folder: RunFolder, is_open_ended: bool = False) -> None:
    """Report on a run whose log has ended. An open-ended run is made for its whole curve, so it misses no target."""
    if not last_step(log):  # a fault ended the run, and its error is the result
        write_run_report(log, folder)
        return
    try:
        if not folder.energy.exists():
            record_energy(log, folder)
    except OSError as error:
        print(f"Warning: the energy could not be recorded ({error}). The result stands.", file=sys.stderr)

    outcome, check = log.outcome(), check_log(log)
    if is_open_ended:
        curve = log.curve()
        outcome = f"the best accuracy in {curve[-1].samples} samples was {max(point.accuracy for point in curve):.3f}"
        findings = [finding for finding in check.findings if finding.rule not in ("missed", "provisional")]
        check = replace(check, findings=findings)
    print(f"Result: {outcome}")
    if first := log.first_evaluation():
        print(f"First evaluation (not the score): {first}")
    print(f"{check.describe()}\nRun folder: {folder.path}")
    try:
        write_run_report(log, folder)
        print(f"Report: {folder.report}", flush=True)
    except OSError as error:
        print(f"Warning: the report could not be written ({error}). `report` can make it later.", file=sys.stderr)


def write_run_report(log: Log, folder: RunFolder) -> None:
    from reasoning_grpo.tools.report.page import write_report  # slow to import

    write_report([RunSet([log], None)], folder.report)
