"""The token ids and the engine's log-probs of a step's completions, for `replay`. A token takes 6 to 12 bytes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from reasoning_grpo.output.rows import UnreadableRecord, require_record
from reasoning_grpo.records import Sample

FORMAT = {"format_version": "1"}
# This adds each token's version of the weights. Without segments, a group's row has the one version of them all.
SEGMENTED_FORMAT = {"format_version": "2"}


def write_tokens(path: Path, samples: Sequence[Sample], with_logprobs: bool, with_versions: bool = False) -> None:
    """Store the completions end to end, in the order of their rows."""
    completions = [sample.completion for sample in samples]
    ids = np.fromiter(chain.from_iterable(completion.token_ids for completion in completions), np.uint32)
    arrays: dict[str, np.ndarray] = {
        "lengths": np.array([len(completion.token_ids) for completion in completions], np.uint32),
        "token_ids": ids.astype(np.uint16) if ids.max() < 2**16 else ids,
    }
    if with_logprobs:
        logprobs = chain.from_iterable(completion.logprobs for completion in completions)
        arrays["logprobs"] = np.fromiter(logprobs, np.float32)
    if with_versions:
        versions, counts = np.array([segment for sample in samples for segment in sample.weight_versions]).T
        arrays["versions"] = versions.astype(np.min_scalar_type(versions.max())).repeat(counts)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(save(arrays, SEGMENTED_FORMAT if with_versions else FORMAT))


DTYPES = {"U8", "U16", "U32", "F32"}


def read_tokens(path: Path, count: int, with_logprobs: bool) -> list[tuple[list[int], list[float]]]:
    """Return each completion's ids and log-probs. Without `with_logprobs`, the log-probs are 0."""
    with _opened(path) as file:
        lengths, ids = file.get_tensor("lengths"), file.get_tensor("token_ids")
        logprobs = file.get_tensor("logprobs") if with_logprobs else np.zeros(ids.shape)
    fits = lengths.shape == (count,) and lengths.all() and ids.shape == logprobs.shape == (sum(lengths.tolist()),)
    if not (fits and (lengths.dtype.kind, ids.dtype.kind, logprobs.dtype.kind) == ("u", "u", "f")):
        raise UnreadableRecord(f"This record does not hold the tokens of {count} completions.", path)
    ends = lengths.cumsum().tolist()
    return [(ids[a:b].tolist(), logprobs[a:b].tolist()) for a, b in zip([0, *ends], ends, strict=False)]


def require_tokens(path: Path, count: float, with_logprobs: bool) -> None:
    """Refuse a file that lacks the tokens of this many completions. Only their lengths are read."""
    with _opened(path) as file:
        lengths = file.get_tensor("lengths")
        names = ["token_ids", "logprobs"] if with_logprobs else ["token_ids"]
        shapes = [file.get_slice(name).get_shape() for name in names]
    if lengths.shape != (count,) or any(shape != [lengths.sum()] for shape in shapes):
        raise UnreadableRecord(f"This record does not hold the tokens of {count:g} completions.", path)


def read_lengths(path: Path) -> list[int]:
    with _opened(path) as file:
        return file.get_tensor("lengths").ravel().tolist()


def read_versions(path: Path) -> np.ndarray:
    """Return the version of the weights that generated each token, in a run with segments."""
    with _opened(path) as file:
        return file.get_tensor("versions")


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    require_record(path)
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
