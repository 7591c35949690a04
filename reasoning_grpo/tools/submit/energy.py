"""The energy of a finished run, and of a submission in MLPerf Power's form."""

import json
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from reasoning_grpo.files import write_whole
from reasoning_grpo.runtime.output.energy import SOURCES, measured_energy
from reasoning_grpo.runtime.output.folder import RunFolder
from reasoning_grpo.runtime.output.log import Log
from reasoning_grpo.runtime.output.mllog import write_power_log
from reasoning_grpo.tools.review.run_sets import FEWEST_RUNS, RunSet, records_of

FORMAT_VERSION = 1


def record_energy(log: Log, folder: RunFolder) -> None:
    """All that is on the clock counts, so a step has its share of the evaluations."""
    (start,), (stop,), steps = log.all("run_start"), log.all("run_stop"), log.all("tracked_stats")
    if not (energy := measured_energy(folder, log.value("system.nodes"), start.time_ms, stop.time_ms)):
        return
    has_a_time = log.succeeded and not log.first("resumed_from_step")
    tokens = sum(step.value["generated_tokens"] for step in steps)
    figures = {
        "joules": energy.joules,
        "joules_to_target": energy.joules if has_a_time else None,
        "joules_per_step": energy.joules / len(steps),
        "joules_per_token": energy.joules / max(tokens, 1),
    }
    write_whole(folder.energy, json.dumps({"format_version": FORMAT_VERSION, "source": energy.source} | figures) + "\n")
    shares = f"{figures['joules_per_step']:,.1f} J a step and {figures['joules_per_token']:.3g} J a generated token"
    total = f"{energy.joules:,.0f} J{' to the target' if has_a_time else ''}"
    print(f"Energy: {total}, {shares}, from {SOURCES[energy.source]}")
    if energy.source == "node":
        for node, readings in enumerate(energy.by_node):
            write_power_log(folder.power_log(node), start.time_ms, [(one.time_ms, one.watts) for one in readings])
        if energy.longest_gap_ms > 1000:
            gap = f"two readings lie {energy.longest_gap_ms / 1000:.1f} s apart"
            print(f"Warning: {gap}, and MLPerf Power asks for one each second.", file=sys.stderr)


def submit_energy(logs: Sequence[Log], results: Path) -> None:
    """Only if every run has whole nodes' readings, since the summarizer takes no fewer."""
    measured = [records_of(log).power_log(0).exists() for log in logs]
    if not all(measured):
        if any(measured):
            print(f"Warning: run {measured.index(False)} has no energy, so the submission has none.", file=sys.stderr)
        return
    for log in logs:
        (destination := results / "power" / log.path.stem).mkdir(parents=True, exist_ok=True)
        for node in range(log.value("system.nodes")):
            shutil.copy(records_of(log).power_log(node), destination)
    scored = RunSet(list(logs), results).scored
    if len(scored) >= FEWEST_RUNS and all(log.succeeded for log in scored):
        kept = sorted(scored, key=lambda log: log.seconds or 0)[1:-1]
        joules = fmean(json.loads(records_of(log).energy.read_bytes())["joules"] for log in kept)
        print(f"Energy to target: {joules:,.1f} J, the mean of the runs between the fastest and the slowest")
