"""What the launcher does beside torchrun: it answers signals, and ends a job that hangs or has lost its files."""

import os
import select
import signal
import sys
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NoReturn, Self

import psutil

from reasoning_grpo.errors import HostFault, Interrupted, RunFailed
from reasoning_grpo.launch.watchdog import Watchdog

AT_ONCE, AFTER_SAVING = (signal.SIGINT, signal.SIGQUIT), (signal.SIGTERM, signal.SIGHUP)
SECONDS_TO_OBEY = 4
RANK_MODULE = "reasoning_grpo.launch.rank"


class Supervision(ExitStack):
    def __init__(self, watchdog: Watchdog, seconds_between_looks: float) -> None:
        super().__init__()
        self._watchdog, self._interval = watchdog, seconds_between_looks
        self._files: set[Path] = set()
        self._groups: set[int] = set()  # each rank leads a process group, with its helpers in it
        self._is_over = threading.Event()
        self.signal: signal.Signals | None = None
        self.hang: RunFailed | None = None

    def __enter__(self) -> Self:
        for number in (*AT_ONCE, *AFTER_SAVING):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                self.callback(signal.signal, number, signal.signal(number, self._on_signal))
        reading, writing = os.pipe()
        os.set_blocking(writing, False)
        self.callback(os.close, reading)
        thread = threading.Thread(target=self._watch, args=[reading], daemon=True)
        thread.start()
        self.callback(thread.join)
        self.callback(os.close, writing)
        self.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writing))
        self.callback(self._is_over.set)
        self.callback(self._require_files)  # its error replaces those that follow from it
        self.callback(self._kill_ranks)
        return self

    def depend_on(self, *files: Path) -> None:
        """End the job if one of these files, in the temporary folder, is deleted."""
        self._files = set(files)

    def _require_files(self) -> None:
        if lost := [path for path in self._files if not path.exists()]:
            raise HostFault(
                f"The job's temporary files in {lost[0].parent} were deleted while it ran.",
                "Set TMPDIR to a folder that nothing cleans up.",
            )

    def _on_signal(self, number: int, _: Any) -> None:
        self.signal = signal.Signals(number)
        if number in AFTER_SAVING and (ranks := self._live_ranks()):
            for rank in ranks:
                with suppress(psutil.Error):
                    rank.send_signal(number)
            return
        self._kill_ranks()
        raise Interrupted(f"Stopped by {self.signal.name}.")

    def _watch(self, signals: int) -> None:
        looked = time.monotonic()
        while not self._is_over.is_set():
            if select.select([signals], [], [], min(self._interval, SECONDS_TO_OBEY))[0]:
                self._enforce(set(os.read(signals, 64)) & {*AT_ONCE, *AFTER_SAVING})
            try:
                self._require_files()
            except HostFault as error:  # torchrun would wait for its rendezvous file, in native code
                self._kill_ranks()
                if not self._is_over.wait(SECONDS_TO_OBEY):
                    self._exit(error)
            if time.monotonic() - looked < self._interval:
                continue
            # Time in which this process was stopped too is no rank's fault.
            passed, looked = min(time.monotonic() - looked, 4 * self._interval), time.monotonic()
            if self._live_ranks() and not self.hang and (hang := self._watchdog.look(passed)):
                self.hang = hang
                self._kill_ranks()

    def _enforce(self, numbers: set[int]) -> None:
        """Exit if a signal goes unanswered: Python runs no handler while torchrun waits in native code."""
        must_end = numbers & set(AT_ONCE) or (numbers and not self._groups and not self._live_ranks())
        if must_end and not self._is_over.wait(SECONDS_TO_OBEY):
            self._exit(Interrupted(f"Stopped by {signal.Signals(min(numbers)).name}."))

    def _exit(self, error: RunFailed) -> NoReturn:
        self._kill_ranks()
        print(f"error: {error}", file=sys.stderr, flush=True)
        time.sleep(0.2)  # for the console's relay
        os._exit(error.exit_status)

    def _live_ranks(self) -> list[psutil.Process]:
        ranks = []
        for child in psutil.Process().children():
            with suppress(psutil.Error):
                if RANK_MODULE in child.cmdline():
                    ranks.append(child)
                    self._groups.add(child.pid)
        return ranks

    def _kill_ranks(self) -> None:
        """Send SIGKILL, since a frozen process answers no other signal."""
        self._live_ranks()
        for group in list(self._groups):
            with suppress(ProcessLookupError):
                os.killpg(group, signal.SIGKILL)
