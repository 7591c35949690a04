"""Read a node's watts while its ranks run. It lives in the launcher, so no fault of a meter can reach a rank."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from reasoning_grpo.config.schema import SystemConfig
from reasoning_grpo.distributed.devices import device_type
from reasoning_grpo.runtime.output.energy import Reading, Source
from reasoning_grpo.runtime.output.rows import append_rows

VARIABLE = "REASONING_GRPO_POWER"
INTERVAL_SECONDS = 0.5  # MLPerf Power asks for one reading per second
REPLY_SECONDS = 5
MAX_WATTS = 1e6


@contextmanager
def metering(system: SystemConfig, path: Path) -> Iterator[None]:
    """Append readings to a file, until the block ends or the meter fails."""
    path.unlink(missing_ok=True)  # those of an earlier attempt
    if not (meter := _choose_meter(system)):
        yield
        return
    is_over = threading.Event()
    thread = threading.Thread(target=_keep_reading, args=[*meter, path, is_over], daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


def _choose_meter(system: SystemConfig) -> tuple[Source, str, int] | None:
    """Return what is measured, the command, and how many numbers it prints."""
    if command := os.environ.get(VARIABLE):
        return "node", command, 1
    if device_type(system) == "cuda" and shutil.which("nvidia-smi") and not system.engine_devices:
        count, visible = system.ranks_per_node, os.environ.get("CUDA_VISIBLE_DEVICES")
        own = shlex.quote(",".join(visible.split(",")[:count] if visible else map(str, range(count))))
        return "board", f"nvidia-smi --id={own} --query-gpu=power.draw --format=csv,noheader,nounits", count
    return None


def _keep_reading(source: Source, command: str, numbers: int, path: Path, is_over: threading.Event) -> None:
    while True:
        is_last, began = is_over.is_set(), time.monotonic()
        try:
            watts = _read_watts(command, numbers)
            append_rows(path, [Reading(time_ms=round(time.time() * 1000), watts=watts, source=source)])
        except (OSError, ValueError) as error:
            print(f"Warning: the power meter failed ({error}), so it is read no more.", file=sys.stderr, flush=True)
            return
        if is_last:
            return
        is_over.wait(INTERVAL_SECONDS - (time.monotonic() - began))


def _read_watts(command: str, numbers: int) -> float:
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, shell=True, stdin=quiet, stdout=subprocess.PIPE, start_new_session=True) as meter:
        try:
            printed, _ = meter.communicate(timeout=REPLY_SECONDS)
        except subprocess.TimeoutExpired as error:
            with suppress(ProcessLookupError):
                os.killpg(meter.pid, signal.SIGKILL)
            raise ValueError(f"it gave no answer in {REPLY_SECONDS} s") from error
    if meter.returncode:
        raise ValueError(f"it ended with status {meter.returncode}")
    with suppress(ValueError):
        watts = [float(word) for word in printed.split()]
        if len(watts) == numbers and all(0 < value < MAX_WATTS for value in watts):
            return sum(watts)
    raise ValueError(f"it printed {printed[:80]!r}, and not a number of watts")
