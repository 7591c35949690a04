"""Conclude a run: record its energy, check its log, print its result and write its report."""

import json
import shutil
import sys
from collections.abc import Sequence
from dataclasses import replace

from reasoning_grpo.files import write_whole
from reasoning_grpo.launch.resuming import last_step
from reasoning_grpo.output.energy import SOURCES, measured_energy
from reasoning_grpo.output.folder import RunFolder
from reasoning_grpo.output.log import Log
from reasoning_grpo.output.mllog import write_power_log
from reasoning_grpo.tools.review.audit.power import power_folder
from reasoning_grpo.tools.review.rules.check import check_log
from reasoning_grpo.tools.review.run_sets import RunSet, records_of

FORMAT_VERSION = 1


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


def record_energy(log: Log, folder: RunFolder) -> None:
    """Write energy.json. Everything on the clock counts, so the energy per step includes the evaluations."""
    (start,), (stop,), steps = log.all("run_start"), log.all("run_stop"), log.all("tracked_stats")
    if not (energy := measured_energy(folder, log.value("system.nodes"), start.time_ms, stop.time_ms)):
        return
    has_time_to_target = log.succeeded and not log.first("resumed_from_step")
    tokens = sum(step.value["generated_tokens"] for step in steps)
    metrics = {
        "joules": energy.joules,
        "joules_to_target": energy.joules if has_time_to_target else None,
        "joules_per_step": energy.joules / len(steps),
        "joules_per_token": energy.joules / max(tokens, 1),
        "missed_readings": energy.missed_readings,
        "longest_gap_seconds": energy.longest_gap_ms / 1000,
    }
    write_whole(folder.energy, json.dumps({"format_version": FORMAT_VERSION, "source": energy.source} | metrics) + "\n")
    rates = f"{metrics['joules_per_step']:,.1f} J per step and {metrics['joules_per_token']:.3g} J per generated token"
    total = f"{energy.joules:,.0f} J{' to the target' if has_time_to_target else ''}"
    print(f"Energy: {total}, {rates}, from {SOURCES[energy.source]}")
    if energy.source == "node":
        for node, readings in enumerate(energy.by_node):
            write_power_log(
                folder.power_log(node), start.time_ms, [(reading.time_ms, reading.watts) for reading in readings]
            )
        if energy.longest_gap_ms > 1000:
            gap = f"two readings lie {energy.longest_gap_ms / 1000:.1f} s apart"
            print(f"Warning: {gap}, and MLPerf Power requires one per second.", file=sys.stderr)


def copy_power_logs(logs: Sequence[Log]) -> None:
    """Copy the power logs to MLPerf's place for them. That needs whole-node readings of every run."""
    measured = [records_of(log).power_log(0).exists() for log in logs]
    if not all(measured):
        if any(measured):
            print(f"Warning: run {measured.index(False)} has no energy, so the submission has none.", file=sys.stderr)
        return
    for log in logs:
        (destination := power_folder(log)).mkdir(parents=True, exist_ok=True)
        for node in range(log.value("system.nodes")):
            shutil.copy(records_of(log).power_log(node), destination)
