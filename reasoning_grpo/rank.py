"""The program that torchrun starts for each device. Verifier workers import it too, so it stays light."""

import json
import os
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

from reasoning_grpo.errors import BenchmarkError, RunFailed


def main(task: str, run: str, model_folder: str, data_folder: str, reports: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # the launcher explains an interruption, once
    threading.Thread(target=_end_with_parent, args=[os.getppid()], daemon=True).start()
    try:
        from reasoning_grpo import assembly
        from reasoning_grpo.config import load_config
        from reasoning_grpo.data.prepared import PreparedData
        from reasoning_grpo.run_folder import RunFolder

        folder = RunFolder(Path(run))
        perform = {"run": assembly.run, "evaluate": assembly.evaluate}[task]
        perform(load_config(str(folder.config)), folder, Path(model_folder), PreparedData(Path(data_folder)))
    except Exception as error:
        _report(error, Path(reports))


def _report(error: Exception, reports: Path) -> None:
    """Leave the cause for the launcher, which prints only the first: the rest follow from it."""
    rank = os.environ["RANK"]
    if isinstance(error, OSError) and error.errno:
        error = RunFailed(f"Rank {rank}: {error}. Check the disk's space and permissions.")
    elif not isinstance(error, BenchmarkError):
        error = RunFailed(f"Rank {rank} crashed:\n{''.join(traceback.format_exception(error))}")
    try:
        (reports / f"{time.time_ns()}-{rank}.json").write_text(json.dumps([error.exit_status, str(error)]))
    except OSError:
        print(error, file=sys.stderr)
    sys.stdout.flush()
    os._exit(error.exit_status)  # an orderly exit could wait for ever on a collective


def _end_with_parent(parent: int) -> None:
    """torchrun puts ranks in sessions of their own, so they would outlive it if it were killed."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(*sys.argv[1:])
