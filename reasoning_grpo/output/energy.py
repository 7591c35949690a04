"""From the nodes' readings to joules, by the arithmetic of mlperf-logging's summarizer."""

import sys
import time
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from pydantic import BaseModel

from reasoning_grpo.output.folder import RunFolder
from reasoning_grpo.output.rows import UnreadableRecord, read_rows

LONGEST_GAP_MS = 10_000
SECONDS_FOR_OTHER_NODES = 6  # to take and write their last reading
SOURCES = {"node": "whole nodes", "board": "the GPUs' board power alone"}


Source = Literal["node", "board"]


class Reading(BaseModel):
    time_ms: int
    watts: float
    source: Source
    missed: int = 0  # failed readings since the one before


@dataclass(frozen=True)
class Energy:
    start_ms: float
    stop_ms: float
    by_node: list[list[Reading]]  # those after the start, up to the first that is not before the stop

    @property
    def source(self) -> str:
        return self.by_node[0][0].source

    @property
    def joules(self) -> float:
        return sum(map(self._mean_watts, self.by_node)) * (self.stop_ms - self.start_ms) / 1000

    @property
    def longest_gap_ms(self) -> float:
        return max(later - earlier for readings in self.by_node for earlier, later in self._spans(readings))

    @property
    def missed_readings(self) -> int:
        return sum(reading.missed for readings in self.by_node for reading in readings)

    def during(self, start_ms: float, stop_ms: float) -> "Energy":
        """Return the energy of a part of the time."""
        return Energy(start_ms, stop_ms, [_between(readings, start_ms, stop_ms) for readings in self.by_node])

    def _mean_watts(self, readings: list[Reading]) -> float:
        """A reading stands for the time since the one before."""
        spans = zip(readings, self._spans(readings), strict=True)
        return sum(reading.watts * (later - earlier) for reading, (earlier, later) in spans) / (
            readings[-1].time_ms - self.start_ms
        )

    def _spans(self, readings: list[Reading]) -> list[tuple[float, float]]:
        return list(pairwise([self.start_ms, *(reading.time_ms for reading in readings)]))


class NoEnergy(Exception):
    """The readings give no figure."""


def measured_energy(folder: RunFolder, nodes: int, start_ms: float, stop_ms: float) -> Energy | None:
    """Return None if no node has readings, or with a warning if they give no figure."""
    if not any(folder.power(node).exists() for node in range(nodes)):
        return None
    deadline = time.monotonic() + (SECONDS_FOR_OTHER_NODES if nodes > 1 else 0)
    while time.monotonic() < deadline and not all(_covering(folder, node, start_ms, stop_ms) for node in range(nodes)):
        time.sleep(0.5)
    try:
        return recorded_energy(folder, nodes, start_ms, stop_ms)
    except NoEnergy as reason:
        print(f"Warning: there is no energy figure, since {reason}.", file=sys.stderr)
        return None


def recorded_energy(folder: RunFolder, nodes: int, start_ms: float, stop_ms: float) -> Energy:
    if not all(by_node := [_covering(folder, node, start_ms, stop_ms) for node in range(nodes)]):
        raise NoEnergy(f"the readings of node {by_node.index([])} do not cover the timed work")
    energy = Energy(start_ms, stop_ms, by_node)
    if len({readings[0].source for readings in by_node}) > 1:
        raise NoEnergy("some nodes read their whole power, and others only their GPUs'")
    if energy.longest_gap_ms > LONGEST_GAP_MS:
        raise NoEnergy(f"a meter was silent for {energy.longest_gap_ms / 1000:.0f} s")
    return energy


def _covering(folder: RunFolder, node: int, start_ms: float, stop_ms: float) -> list[Reading]:
    try:
        return _between([reading for _, reading in read_rows(folder.power(node), Reading)], start_ms, stop_ms)
    except UnreadableRecord:
        return []


def _between(readings: list[Reading], start_ms: float, stop_ms: float) -> list[Reading]:
    """Return the readings that cover this time, or none if they end too early."""
    later = [reading for reading in readings if reading.time_ms > start_ms]
    last = next((place for place, reading in enumerate(later) if reading.time_ms >= stop_ms), -1)
    return later[: last + 1]
