"""A rank's signs of life, which a thread writes to a file for the launchers' watchdogs."""

import json
import os
import socket
import sys
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from types import FrameType

import psutil

from reasoning_grpo import activity
from reasoning_grpo.files import write_whole

BUSY = 0.05  # of one core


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
    helpers = {thread.ident for thread in threading.enumerate() if not isinstance(thread, threading._DummyThread)} - {
        main
    }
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
