"""Tells a job that hangs from one that is slow, by its ranks' pulses, and names the rank to blame.

A rank that waits for a slow one gets nowhere either, so no deadline for one rank would do, as torch's timers set it.
"""

import json
import re
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from reasoning_grpo.config.schema import SystemConfig
from reasoning_grpo.errors import RunFailed, error_to_json
from reasoning_grpo.launch.pulse import Pulse, pulse_file
from reasoning_grpo.whole_files import write_whole

# Shares of system.stall_seconds. The rest is for ending the job.
WARN_AT, END_AT = 0.35, 0.75
HANG = "hang.txt"  # for other nodes, whose ranks will only see their peers go
WAITS_FOR_OTHERS = re.compile(r'File "[^"]*/distributed/|_engine_run_backward')


@dataclass
class _Watched:
    pulse: Pulse = field(default_factory=lambda: Pulse(host="an unknown host"))
    silent: float = 0  # seconds without a beat
    still: float = 0  # seconds without a move


class Watchdog:
    def __init__(self, system: SystemConfig, folder: Path) -> None:
        self._system, self._folder = system, folder
        self._ranks = [_Watched() for _ in range(system.ranks)]
        self._has_warned = False

    def look(self, seconds_passed: float) -> RunFailed | None:
        """Why the job must end, if it must."""
        for rank, watched in enumerate(self._ranks):
            before = watched.pulse
            with suppress(OSError, ValueError):
                watched.pulse = Pulse(**json.loads(pulse_file(self._folder, rank).read_bytes()))
            beats = watched.pulse.beats != before.beats or watched.pulse.has_ended
            watched.silent = 0 if beats else watched.silent + seconds_passed
            watched.still = 0 if watched.pulse.moves != before.moves else watched.still + seconds_passed

        limit = self._system.stall_seconds
        rank, seconds, state = self._suspect()
        pulse = self._ranks[rank].pulse
        name = self._system.rank_name(rank, with_role=True)
        who = f"{name} on {pulse.host} {state} for {seconds:.0f} s, in {pulse.phase}"
        if seconds >= END_AT * limit:
            ended = f"{who}, so the job was ended (system.stall_seconds={limit:g})."
            hang = RunFailed(ended, details=f"Its Python stack:\n{pulse.stack}")
            with suppress(OSError):
                write_whole(self._folder / HANG, error_to_json(hang))
            return hang
        if seconds >= WARN_AT * limit and not self._has_warned:
            print(f"Warning: {who}. The job ends if that lasts {END_AT * limit:.0f} s.", file=sys.stderr, flush=True)
        self._has_warned = seconds >= WARN_AT * limit
        return None

    def all_stacks(self) -> str:
        name = self._system.rank_name
        return "".join(
            f"{name(rank, with_role=True)} on {one.pulse.host}, in {one.pulse.phase}:\n{one.pulse.stack}\n"
            for rank, one in enumerate(self._ranks)
        )

    def _suspect(self) -> tuple[int, float, str]:
        ranks = self._ranks
        stalled = min(one.still for one in ranks)
        frozen = max(range(len(ranks)), key=lambda rank: ranks[rank].silent)
        if ranks[frozen].silent > stalled / 2:
            return frozen, max(ranks[frozen].silent, stalled), "has been frozen"

        def suspicion(rank: int) -> tuple[bool, bool, float]:
            """The others come to a stop later, in a collective."""
            pulse = ranks[rank].pulse
            innermost = "".join(re.findall(r'  File ".*\n', pulse.stack)[-1:])
            return not pulse.has_ended, not WAITS_FOR_OTHERS.search(innermost), ranks[rank].still

        return max(range(len(ranks)), key=suspicion), stalled, "has been stuck in a call"
