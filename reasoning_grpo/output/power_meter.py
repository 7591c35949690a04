"""Read a node's watts while its ranks run. It lives in the launcher, so no fault of a meter can reach a rank."""

import os
import select
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path

from reasoning_grpo.config.schema import SystemConfig
from reasoning_grpo.distributed.devices import device_type
from reasoning_grpo.output.energy import LONGEST_GAP_MS, Reading, Source
from reasoning_grpo.output.rows import append_rows

VARIABLE = "REASONING_GRPO_POWER"
INTERVAL_SECONDS = 0.5  # MLPerf Power asks for one reading per second
REPLY_SECONDS = 5
MAX_WATTS = 1e6
Meter = Callable[[], Generator[float, None, None]]  # starts a series of readings, in watts, which raises if one fails


@contextmanager
def metering(system: SystemConfig, path: Path) -> Iterator[None]:
    """Append readings to a file until the block ends."""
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


def _choose_meter(system: SystemConfig) -> tuple[Source, Meter] | None:
    if command := os.environ.get(VARIABLE):
        return "node", partial(_node_readings, command)
    if device_type(system) == "cuda" and shutil.which("nvidia-smi") and not system.engine_devices:
        count, visible = system.ranks_per_node, os.environ.get("CUDA_VISIBLE_DEVICES")
        return "board", partial(
            _board_readings, visible.split(",")[:count] if visible else list(map(str, range(count)))
        )
    return None


def _keep_reading(source: Source, meter: Meter, path: Path, is_over: threading.Event) -> None:
    """Read until one reading lies past the end. After a failure, the next reading stands for the whole gap."""
    missed, has_warned = 0, False
    while True:
        try:
            with closing(meter()) as readings:
                for watts in readings:
                    is_last, now_ms = is_over.is_set(), round(time.time() * 1000)
                    append_rows(path, [Reading(time_ms=now_ms, watts=watts, source=source, missed=missed)])
                    if is_last:
                        return
                    missed = 0
        except (OSError, ValueError) as error:
            if not has_warned:
                print(
                    f"Warning: the power meter failed ({error}). It will be tried again.", file=sys.stderr, flush=True
                )
            missed, has_warned = missed + 1, True
        if is_over.is_set() and missed > 1:
            return
        is_lost = missed * INTERVAL_SECONDS > LONGEST_GAP_MS / 1000  # so there is no hurry any more
        is_over.wait(REPLY_SECONDS if is_lost else INTERVAL_SECONDS)


def _node_readings(command: str) -> Generator[float, None, None]:
    """Run the user's command for each reading."""
    while True:
        began = time.monotonic()
        with _running(["/bin/sh", "-c", command]) as meter:
            try:
                printed, _ = meter.communicate(timeout=REPLY_SECONDS)
            except subprocess.TimeoutExpired as error:
                raise ValueError(f"it gave no answer in {REPLY_SECONDS} s") from error
        if meter.returncode:
            raise ValueError(f"it ended with status {meter.returncode}")
        yield _watts(printed)
        time.sleep(max(0, began + INTERVAL_SECONDS - time.monotonic()))


def _board_readings(devices: list[str]) -> Generator[float, None, None]:
    """Follow one nvidia-smi, which prints a line per GPU in each interval. Starting it would take longer than that."""
    unbuffered = ["stdbuf", "-oL"] if shutil.which("stdbuf") else []
    query = ["--query-gpu=power.draw", "--format=csv,noheader,nounits", f"--loop-ms={INTERVAL_SECONDS * 1000:.0f}"]
    with _running([*unbuffered, "nvidia-smi", f"--id={','.join(devices)}", *query]) as meter:
        while True:
            yield sum(_watts(_next_line(meter)) for _ in devices)


@contextmanager
def _running(program: list[str]) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(
        program, bufsize=0, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, start_new_session=True
    ) as process:
        try:
            yield process
        finally:
            if process.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def _next_line(meter: subprocess.Popen[bytes]) -> bytes:
    assert meter.stdout
    if not select.select([meter.stdout], [], [], REPLY_SECONDS)[0]:
        raise ValueError(f"it gave no answer in {REPLY_SECONDS} s")
    return meter.stdout.readline()


def _watts(printed: bytes) -> float:
    with suppress(ValueError):
        if 0 < (watts := float(printed)) < MAX_WATTS:
            return watts
    raise ValueError(f"it printed {printed[:80]!r}, and not a number of watts")
