"""The token ids and the engine's log-probs of a step's answers, for `replay`. A token takes 6 to 12 bytes."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import numpy as np
from safetensors.numpy import save

from reasoning_grpo.records import Group

FORMAT = {"format_version": "1"}
# This adds each token's version of the weights. Without segments, a group's row has the one version of them all.
SEGMENTED_FORMAT = {"format_version": "2"}


def write_tokens(path: Path, groups: Sequence[Group], with_logprobs: bool, with_versions: bool = False) -> None:
    """The answers lie end to end, in the order of the rows."""
    answers = [candidate.completion for group in groups for candidate in group.candidates]
    ids = np.fromiter(chain.from_iterable(one.token_ids for one in answers), np.uint32)
    arrays: dict[str, np.ndarray] = {
        "lengths": np.array([len(one.token_ids) for one in answers], np.uint32),
        "token_ids": ids.astype(np.uint16) if ids.max() < 2**16 else ids,
    }
    if with_logprobs:
        arrays["logprobs"] = np.fromiter(chain.from_iterable(one.logprobs for one in answers), np.float32)
    if with_versions:
        versions, counts = np.array([segment for one in answers for segment in one.versions]).T
        arrays["versions"] = versions.astype(np.min_scalar_type(versions.max())).repeat(counts)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(save(arrays, SEGMENTED_FORMAT if with_versions else FORMAT))
