"""Tell a hung job from a slow one, and name the rank to blame. Each rank writes a heartbeat, and its launcher reads it.

A rank that waits for a slow peer makes no progress either, so torch's per-rank timeouts cannot tell the two apart.
"""

import json
import os
import re
import socket
import sys
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING

import psutil

from reasoning_grpo import activity
from reasoning_grpo.errors import RunFailed, error_to_json
from reasoning_grpo.files import write_whole

if TYPE_CHECKING:  # a rank beats before its slow imports
    from reasoning_grpo.config.schema import SystemConfig

BUSY = 0.05  # of one core
# Shares of system.stall_seconds. The rest is for ending the job.
WARN_AT, END_AT = 0.35, 0.75
HANG = "hang.txt"  # for other nodes, whose ranks will only see their peers go
WAITS_FOR_OTHERS = re.compile(r'File "[^"]*/distributed/|_engine_run_backward')


@dataclass
class Heartbeat:
    beats: int = 0  # stops when the process is frozen
    moves: int = 0  # stops when it is alive but makes no progress
    host: str = ""
    phase: str = "start-up"
    stack: str = ""
    collectives: str = "not recorded"  # by torch's flight recorder, once the rank has stopped moving
    has_ended: bool = False


own = Heartbeat()
_wake = threading.Event()


def heartbeat_file(folder: Path, rank: int) -> Path:
    return folder / f"rank_{rank}.json"


def start_heartbeat(path: Path, seconds: float) -> threading.Thread:
    path.parent.mkdir(exist_ok=True)
    own.host = socket.gethostname()
    thread = threading.Thread(target=_beat, args=[path, seconds], daemon=True)
    thread.start()
    return thread


def end_heartbeat(thread: threading.Thread) -> None:
    own.has_ended = True
    _wake.set()
    thread.join(5)


def _beat(path: Path, seconds: float) -> None:
    used, places, signs = 0.0, list[tuple[int, int]](), 0
    while True:
        is_last, used_before, places_before, signs_before = own.has_ended, used, places, signs
        used, places, signs = _processor_seconds(), _look_at_frames(), activity.signs_of_work
        stack_changed = places != places_before or not all(seen for _, seen in places)
        if stack_changed or used - used_before > BUSY * seconds or signs != signs_before:
            own.moves += 1
        else:
            own.collectives = _collectives()
        own.beats += 1
        own.phase = activity.phase
        with suppress(OSError):  # a full disk has its own message
            write_whole(path, json.dumps(asdict(own)))
        if is_last:
            return
        _wake.wait(seconds)


def _collectives() -> str:
    """Return, per process group, the numbers of the last collective that began and the last that ended."""
    c10d = sys.modules.get("torch._C._distributed_c10d")
    dumps = [getattr(c10d, name, None) for name in ("_dump_nccl_trace_json", "_dump_fr_trace_json")]
    return json.dumps([json.loads(dump(includeCollectives=False)).get("pg_status", {}) for dump in dumps if dump])


def _look_at_frames() -> list[tuple[int, int]]:
    """Return the instruction of the main thread and of autograd's, each with whether its call was seen before."""
    main, frames = threading.main_thread().ident or 0, sys._current_frames()
    started = {thread.ident for thread in threading.enumerate() if not isinstance(thread, threading._DummyThread)}
    helpers = started - {main}
    own.stack = "".join(traceback.format_stack(frames[main])) if main in frames else ""
    return [(frame.f_lasti, _mark(frame)) for thread, frame in frames.items() if thread not in helpers]


def _mark(frame: FrameType) -> bool:
    """Mark a frame as seen, in a flag that only debuggers use. A reference to it would keep its tensors alive."""
    seen, frame.f_trace_lines = not frame.f_trace_lines, False
    return seen


def _processor_seconds() -> float:
    """Return the CPU time used, including that of child processes such as compilers."""
    times = os.times()
    seconds = times.children_user + times.children_system
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            seconds += sum(child.cpu_times()[:4])
    return seconds + (0 if activity.spins_while_waiting else time.process_time() - time.thread_time())


@dataclass
class _Watched:
    heartbeat: Heartbeat = field(default_factory=lambda: Heartbeat(host="an unknown host"))
    silent: float = 0  # seconds without a beat
    still: float = 0  # seconds without a move


class Watchdog:
    def __init__(self, system: "SystemConfig", folder: Path) -> None:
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
