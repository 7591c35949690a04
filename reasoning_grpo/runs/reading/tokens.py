"""Reading the token records."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from reasoning_grpo.runs.reading.rows import MAX_BYTES, UnreadableRecord
from reasoning_grpo.runs.token_records import FORMAT, SEGMENTED_FORMAT

DTYPES = {"U8", "U16", "U32", "F32"}


def read_tokens(path: Path, answers: int, with_logprobs: bool) -> list[tuple[list[int], list[float]]]:
    """Each answer's ids and log-probs. Without log-probs they are 0."""
    with _opened(path) as file:
        lengths, ids = file.get_tensor("lengths"), file.get_tensor("token_ids")
        logprobs = file.get_tensor("logprobs") if with_logprobs else np.zeros(ids.shape)
    fits = lengths.shape == (answers,) and lengths.all() and ids.shape == logprobs.shape == (sum(lengths.tolist()),)
    if not (fits and (lengths.dtype.kind, ids.dtype.kind, logprobs.dtype.kind) == ("u", "u", "f")):
        raise UnreadableRecord(f"This record does not hold the tokens of {answers} answers.", path)
    ends = lengths.cumsum().tolist()
    return [(ids[a:b].tolist(), logprobs[a:b].tolist()) for a, b in zip([0, *ends], ends, strict=False)]


def read_versions(path: Path) -> np.ndarray:
    """That of the weights which made each token, in a run with segments."""
    with _opened(path) as file:
        return file.get_tensor("versions")


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    if not path.is_file() or path.stat().st_size > MAX_BYTES:
        raise UnreadableRecord("This record is missing, or over 8 GiB.", path)
    try:
        with safe_open(path, "numpy") as file:
            tensors = file.keys()
            if file.metadata() != (SEGMENTED_FORMAT if "versions" in tensors else FORMAT):
                raise UnreadableRecord("This record has a format that this release does not know. Upgrade it.", path)
            if {file.get_slice(name).get_dtype() for name in tensors} - DTYPES:
                raise UnreadableRecord("This record holds numbers of a type that no run writes.", path)
            yield file
    except (SafetensorError, TypeError) as error:
        raise UnreadableRecord(f"This record is damaged ({error}).", path) from error
