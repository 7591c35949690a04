"""Tell a hung job from a slow one by its ranks' heartbeats, and name the rank to blame.

A rank that waits for a slow peer makes no progress either, so torch's per-rank timeouts cannot tell the two apart.
"""

import json
import re
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from reasoning_grpo import activity
from reasoning_grpo.config.schema import SystemConfig
from reasoning_grpo.errors import RunFailed, error_to_json
from reasoning_grpo.files import write_whole
from reasoning_grpo.runtime.launch.heartbeat import Heartbeat, heartbeat_file

# Shares of system.stall_seconds. The rest is for ending the job.
WARN_AT, END_AT = 0.35, 0.75
HANG = "hang.txt"  # for other nodes, whose ranks will only see their peers go
WAITS_FOR_OTHERS = re.compile(r'File "[^"]*/distributed/|_engine_run_backward')


@dataclass
class _Watched:
    heartbeat: Heartbeat = field(default_factory=lambda: Heartbeat(host="an unknown host"))
    silent: float = 0  # seconds without a beat
    still: float = 0  # seconds without a move


class Watchdog:
    def __init__(self, system: SystemConfig, folder: Path) -> None:
        self._system, self._folder = system, folder
        self._ranks = [_Watched() for _ in range(system.ranks)]
        self._has_warned = False

    def look(self, seconds_passed: float) -> RunFailed | None:
        """Read the heartbeats, and return an error if the job must end."""
        for rank, watched in enumerate(self._ranks):
            before = watched.heartbeat
            with suppress(OSError, ValueError):
                watched.heartbeat = Heartbeat(**json.loads(heartbeat_file(self._folder, rank).read_bytes()))
            beats = watched.heartbeat.beats != before.beats or watched.heartbeat.has_ended
            watched.silent = 0 if beats else watched.silent + seconds_passed
            watched.still = 0 if watched.heartbeat.moves != before.moves else watched.still + seconds_passed

        suspect, seconds, is_frozen = self._suspect(seconds_passed)
        is_at_the_disk = any(watched.heartbeat.phase in (activity.SAVING, activity.LOADING) for watched in self._ranks)
        key = "checkpoint_seconds" if is_at_the_disk and not is_frozen else "stall_seconds"
        limit, heartbeat = getattr(self._system, key), self._ranks[suspect or 0].heartbeat
        if suspect is None:
            who = f"All ranks have been stuck for {seconds:.0f} s, and none stands out. Rank 0 is in {heartbeat.phase}"
        else:
            name, state = self._system.rank_name(suspect, with_role=True), "frozen" if is_frozen else "stuck in a call"
            who = f"{name} on {heartbeat.host} has been {state} for {seconds:.0f} s, in {heartbeat.phase}"
        if seconds >= END_AT * limit:
            ended = f"{who}, so the job was ended (system.{key}={limit:g})."
            fix = "traceback.txt has each rank's stack and its last collectives."
            hang = RunFailed(ended, fix, details=f"Its Python stack:\n{heartbeat.stack}")
            with suppress(OSError):
                write_whole(self._folder / HANG, error_to_json(hang))
            return hang
        if seconds >= WARN_AT * limit and not self._has_warned:
            print(f"Warning: {who}. The job ends if that lasts {END_AT * limit:.0f} s.", file=sys.stderr, flush=True)
        self._has_warned = seconds >= WARN_AT * limit
        return None

    def all_stacks(self) -> str:
        return "".join(
            f"{self._system.rank_name(rank, with_role=True)} on {beat.host}, in {beat.phase}:\n{beat.stack}"
            f"Its collectives: {beat.collectives}\n\n"
            for rank, beat in enumerate(watched.heartbeat for watched in self._ranks)
        )

    def _suspect(self, beat_seconds: float) -> tuple[int | None, float, bool]:
        """Return the rank to blame if one stands out, the seconds of the hang, and whether that rank is frozen."""
        ranks = self._ranks
        stalled = min(watched.still for watched in ranks)
        frozen = max(range(len(ranks)), key=lambda rank: ranks[rank].silent)
        if ranks[frozen].silent > stalled / 2:
            return frozen, max(ranks[frozen].silent, stalled), True

        def suspicion(rank: int) -> tuple[bool, bool]:
            """Rank those last that wait in a collective. Under NCCL, though, they can wait in any call after it."""
            heartbeat = ranks[rank].heartbeat
            innermost = "".join(re.findall(r'  File ".*\n', heartbeat.stack)[-1:])
            return not heartbeat.has_ended, not WAITS_FOR_OTHERS.search(innermost)

        most = max(map(suspicion, range(len(ranks))))
        alike = [rank for rank in range(len(ranks)) if suspicion(rank) == most]
        longest = max(ranks[rank].still for rank in alike)
        earliest = [rank for rank in alike if ranks[rank].still >= longest - 2 * beat_seconds]
        return earliest[0] if len(earliest) == 1 else None, stalled, False
