"""Remove secrets from all that a launcher and its ranks print, and copy it into the run's folder."""

import os
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TextIO

from reasoning_grpo.config import Config
from reasoning_grpo.config.secrets import redact, redacted_stream, secret_texts
from reasoning_grpo.errors import BenchmarkError
from reasoning_grpo.output.folder import RunFolder

_keeping = threading.Lock()


class _Copy:
    def __init__(self, folder: RunFolder, node: int, secrets: list[str]) -> None:
        self._folder, self._path, self._secrets = folder, folder.console(node), secrets
        self._waiting = b""
        self._lock = threading.Lock()

    def keep(self, text: bytes) -> None:
        """Append to the copy. Hold the text until node 0 has claimed the folder, which must be empty until then."""
        with self._lock, suppress(OSError):
            self._waiting += text
            if self._folder.config.exists():
                text, self._waiting = self._waiting, b""
                with self._path.open("ab") as file:
                    file.write(text)

    def relay(self, pipe: int, terminal: int) -> None:
        for text in redacted_stream(iter(partial(os.read, pipe, 2**16), b""), self._secrets):
            self.keep(text)
            with suppress(OSError):  # the run outlives a reader that has gone
                while text:
                    text = text[os.write(terminal, text) :]
        os.close(pipe)
        os.close(terminal)


@contextmanager
def kept_console(config: Config, folder: RunFolder, node: int = 0, all_to_stderr: bool = False) -> Iterator[None]:
    """Redirect the file descriptors, so as to get what native libraries print too. The outermost call decides."""
    if not _keeping.acquire(blocking=False):
        yield
        return
    secrets = secret_texts(config.system)
    copy = _Copy(folder, node, secrets)
    _flush()
    saved, relays = {number: os.dup(number) for number in (1, 2)}, []
    for number in saved:
        reading, writing = os.pipe()
        terminal = os.dup(saved[2 if all_to_stderr else number])
        relays.append(threading.Thread(target=copy.relay, args=[reading, terminal], daemon=True))
        relays[-1].start()
        os.dup2(writing, number)
        os.close(writing)
    last_words = ""
    try:
        yield
    except Exception as error:
        last_words = f"error: {error}\n" if isinstance(error, BenchmarkError) else traceback.format_exc()
        raise
    finally:
        _flush()
        for number, original in saved.items():
            os.dup2(original, number)
            os.close(original)
        for relay in relays:
            relay.join(timeout=2)  # a helper process may still hold the pipe
        copy.keep(redact(last_words, secrets).encode(errors="replace"))
        _keeping.release()


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()


class _Forgiving:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
        return len(text)


def outlive_the_terminal() -> None:
    """Drop output once its reader has gone, in place of raising an error."""
    for name, number in (("stdout", 1), ("stderr", 2)):
        stream = getattr(sys, name)
        if stream is None:  # it was closed from the start
            os.dup2(os.open(os.devnull, os.O_WRONLY), number)
            stream = os.fdopen(number, "w", closefd=False)
        setattr(sys, name, stream if isinstance(stream, _Forgiving) else _Forgiving(stream))
