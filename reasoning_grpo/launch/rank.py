"""The program that torchrun starts for each device. Verifier workers import it too, so it stays light."""

import ctypes
import faulthandler
import gc
import os
import pickle
import pkgutil
import re
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from reasoning_grpo.errors import (
    DISK_ERRORS,
    BenchmarkError,
    HostFault,
    Interrupted,
    LostPeer,
    OutOfMemory,
    RunFailed,
    disk_advice,
    error_to_json,
    first_line,
)
from reasoning_grpo.launch.watchdog import end_heartbeat, heartbeat_file, start_heartbeat

if TYPE_CHECKING:
    from reasoning_grpo.config import Config
    from reasoning_grpo.distributed.job import Job
    from reasoning_grpo.output.folder import RunFolder

PR_SET_PDEATHSIG = 1
CALL, RESULT, REPORTS = "call.pickle", "result.pickle", "reports"  # in the launcher's own scratch folder


class Call(NamedTuple):
    """What a launcher tells its ranks."""

    task: str
    config: "Config"
    folder: "RunFolder"
    model_folder: Path
    arguments: tuple[Any, ...]
    is_metered: bool


def perform(call: Call, job: "Job") -> Any:
    from reasoning_grpo.launch.stages import rank_context

    task = pkgutil.resolve_name(call.task)
    return task(rank_context(call.config, call.folder, call.model_folder, job), *call.arguments)


def main(scratch: Path, heartbeats: str, beat_seconds: str, launcher: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # the launcher explains an interruption, once
    faulthandler.enable()  # a crash in native code leaves its Python stack on the console
    if sys.platform == "linux":  # so that a rank that was stopped also notices the launcher's end
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGCONT)
    threading.Thread(target=_end_with_parent, args=[int(launcher)], daemon=True).start()
    name = f"Rank {os.environ['RANK']}"
    tracebacks = Path(os.devnull)
    redacted: Callable[[str], str] = str  # until the config says which secrets there are
    try:
        beating = start_heartbeat(heartbeat_file(Path(heartbeats), int(os.environ["RANK"])), float(beat_seconds))
        gc.disable()  # imports make a million lasting objects, which it would search again and again
        from reasoning_grpo.config.secrets import redact, secret_texts
        from reasoning_grpo.distributed.job import join_job

        call = pickle.loads((scratch / CALL).read_bytes())
        tracebacks, system = call.folder.tracebacks, call.config.system
        redacted = partial(redact, secrets=secret_texts(system))
        pkgutil.resolve_name(call.task)  # for its imports
        gc.freeze()
        gc.enable()
        name = system.rank_name(int(os.environ["RANK"]))
        with join_job(system) as job:
            result = perform(call, job)
            job.barrier()
        if job.is_main:
            (scratch / RESULT).write_bytes(pickle.dumps(result))
        end_heartbeat(beating)
        gc.freeze()  # for a quick exit
    except Exception as error:
        if not isinstance(error, Interrupted):
            with suppress(OSError), tracebacks.open("a", encoding="utf-8", errors="replace") as file:
                file.write(redacted(f"{name} on {socket.gethostname()}:\n{traceback.format_exc()}\n"))
        explained = _explained(name, error)
        for part in ("cause", "fix", "details"):
            setattr(explained, part, redacted(getattr(explained, part)))
        _report(explained, scratch / REPORTS)


def _report(error: BenchmarkError, reports: Path) -> None:
    """Leave the cause for the launcher, which prints only the first: the rest follow from it."""
    try:
        (reports / f"{time.time_ns()}-{os.getpid()}.json").write_text(error_to_json(error))
    except OSError:
        print(error, file=sys.stderr)
    sys.stdout.flush()
    os._exit(error.exit_status)  # an orderly exit could wait for ever on a collective


def _explained(name: str, error: Exception) -> BenchmarkError:
    summary = first_line(error)
    if isinstance(error, BenchmarkError):
        return error
    if advice := disk_advice(error):
        kind = HostFault if isinstance(error, OSError) and error.errno in DISK_ERRORS else RunFailed
        return kind(f"{name}: {error}.", advice)
    if isinstance(error, MemoryError) or "out of memory" in summary or "can't allocate memory" in summary:
        return OutOfMemory(f"{name} ran out of memory.", "`reasoning-grpo plan` says what to change.", details=summary)
    if isinstance(error, RuntimeError) and re.search("Connection (closed|reset) by peer", summary):
        return LostPeer(f"{name} lost touch with a rank that has ended.", "Its node's output gives the cause.")
    return RunFailed(f"{name} crashed: {summary}", details="".join(traceback.format_exception(error)))


def _end_with_parent(parent: int) -> None:
    """Kill this rank once torchrun is gone. It starts ranks in sessions of their own, so they would outlive it."""
    while os.getppid() == parent:
        time.sleep(0.1)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
