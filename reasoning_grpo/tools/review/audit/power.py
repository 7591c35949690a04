"""Hold a submission's power files to its runs' own readings, and compute its energy as MLPerf's summarizer does."""

import math
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

from reasoning_grpo.output.energy import Energy, NoEnergy, recorded_energy
from reasoning_grpo.output.log import Log, number, read_log
from reasoning_grpo.tools.findings import CheckResult, Finding
from reasoning_grpo.tools.review.run_sets import RunSet, minutes_to_target, records_of
from reasoning_grpo.tools.user_files import read_json_object

MAX_NODES = 4096


def power_folder(log: Log) -> Path:
    """Return MLPerf's place for the power logs of a result_N.txt."""
    return log.path.parent / "power" / log.path.stem


def claims_energy(runs: RunSet) -> bool:
    return bool(runs.folder) and any(power_folder(log).exists() for log in runs.logs)


def check_power(runs: RunSet) -> CheckResult | None:
    """Return None for a set that has no figure of energy at all."""
    is_claimed = claims_energy(runs)
    if not (metered := [log for log in runs.logs if is_claimed or records_of(log).energy.exists()]):
        return None
    findings = [finding for log in metered for finding in _findings(log, is_claimed)]
    if is_claimed:
        findings += _switch_differences(runs)
    return CheckResult(runs.folder or runs.logs[0].path, findings, "power", "the files agree with the runs' readings")


def joules_to_target(runs: RunSet, scale: float) -> float | None:
    """Average the energy of the runs between the fastest and the slowest. `check_power` must have passed."""
    if not claims_energy(runs):
        return None
    counted = sorted(runs.scored, key=minutes_to_target)[1:-1]
    return scale * fmean(_energy(log).joules + _switch_watts(log) * (log.seconds or 0) for log in counted)


def _energy(log: Log) -> Energy:
    start, stop, nodes = log.first("run_start"), log.first("run_stop"), log.value("system.nodes")
    if not (start and stop and type(nodes) is int and 1 <= nodes <= MAX_NODES):
        raise NoEnergy("the log is incomplete")
    return recorded_energy(records_of(log), nodes, start.time_ms, stop.time_ms)


def _findings(log: Log, is_claimed: bool) -> Iterator[Finding]:
    run = records_of(log)
    try:
        energy = _energy(log)
    except NoEnergy as reason:
        yield Finding("power", f"The run has power files, but {reason}.", file=log.path)
        return
    if not _states(run.energy, energy.joules):
        message = f"It is missing, or does not give the {energy.joules:,.1f} J of the run's readings."
        yield Finding("power", message, file=run.energy)
    if not is_claimed:
        return
    if energy.source != "node":
        yield Finding("power", "MLPerf Power needs readings of whole nodes, and these are the GPUs'.", file=log.path)
        return
    expected = {power_folder(log) / run.power_log(node).name: node for node in range(len(energy.by_node))}
    for path in sorted(set(power_folder(log).glob("node_*.txt")) - expected.keys()):
        yield Finding("power", "The run had no such node.", file=path)
    for path, node in expected.items():
        for copy in (path, run.power_log(node)):
            if not _logs_readings(copy, energy, node):
                yield Finding("power", f"It is missing, or differs from node {node}'s own readings.", file=copy)
    for path in sorted(power_folder(log).glob("sw_*.txt")):
        if _estimated_watts(path) is None:
            message = "A switch's file needs one positive interconnect_power_est, and at most one conversion_eff."
            yield Finding("power", message, file=path)


def _switch_differences(runs: RunSet) -> Iterator[Finding]:
    """Require the same switches in every run. The score drops two runs, and would drop a switch with them."""
    first, *others = runs.logs
    for log in others:
        if _switches(log) != _switches(first):
            message = f"Every run needs the same sw_J.txt files and estimates, but {first.path.stem} has others."
            yield Finding("power", message, file=power_folder(log))


def _states(path: Path, joules: float) -> bool:
    fields = read_json_object(path)
    try:
        return all(math.isclose(value, joules) for value in (fields["joules"], fields["joules_to_target"] or joules))
    except (TypeError, KeyError, OverflowError):
        return False


def _logs_readings(path: Path, energy: Energy, node: int) -> bool:
    if not path.is_file() or (log := read_log(path)).broken_lines:
        return False
    readings = energy.by_node[node]
    return [(event.time_ms, event.key, event.value) for event in log.events] == [
        (energy.start_ms, "conversion_eff", 1.0),
        (energy.start_ms, "power_measurement_start", None),
        *((reading.time_ms, "power_reading", reading.watts) for reading in readings),
        (readings[-1].time_ms, "power_measurement_stop", None),
    ]


def _switch_watts(log: Log) -> float:
    return sum(watts or 0 for watts in _switches(log).values())


def _switches(log: Log) -> dict[str, float | None]:
    return {path.name: _estimated_watts(path) for path in power_folder(log).glob("sw_*.txt")}


def _estimated_watts(path: Path) -> float | None:
    """Read a network switch's estimate. The summarizer applies only an efficiency that is logged before it."""
    if not path.is_file():
        return None
    log = read_log(path)
    estimates, efficiencies = log.all("interconnect_power_est"), log.all("conversion_eff")
    if len(estimates) != 1 or len(efficiencies) > 1 or log.broken_lines:
        return None
    factors = [number(event.value) or 0 for event in (*estimates, *efficiencies) if event.line <= estimates[0].line]
    return math.prod(factors) if min(factors) > 0 else None
