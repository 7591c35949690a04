"""A micro-batch as one row of tokens, with no padding between its samples.

Samples are laid out as a prefix tree in depth-first order, so whatever they start with in common,
their prompt above all, is computed once:

    samples   a b c d        row      a b c d e f
              a b c e        position 0 1 2 3 3 2
              a b f          end      6 6 5 4 5 6

Token q attends to token k exactly when k <= q < end[k], which is when k is on the path to q.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from reasoning_grpo.records import Sample

BLOCK = 128  # tokens that attention takes together


@dataclass(frozen=True)
class Pack:
    """All on the host, so that reading a value never waits for the device."""

    # One value for each token in the row.
    input_ids: Tensor
    positions: Tensor
    ends: Tensor
    # One value for each completion token, in the order of the tokens that predict them.
    predictors: Tensor
    targets: Tensor
    places: Tensor  # where each token stands in that order, through the samples as they were given


def pack_samples(samples: Sequence[Sample]) -> Pack:
    in_order = sorted(range(len(samples)), key=lambda number: samples[number].input_ids)
    sequences = [np.array(sample.input_ids) for sample in samples]
    input_ids, positions, ends = np.empty((3, sum(map(len, sequences))), dtype=np.int64)
    previous = path = np.empty(0, dtype=np.int64)  # the last sequence, and where in the row it lies
    predictors = []
    size = 0
    for number in in_order:
        sequence = sequences[number]
        shared = common_length(previous, sequence)
        new = np.arange(size, size + len(sequence) - shared)
        input_ids[new], positions[new] = sequence[shared:], np.arange(shared, len(sequence))
        previous, path, size = sequence, np.concatenate([path[:shared], new]), size + len(new)
        ends[path] = size
        predictors.append(path[len(samples[number].prompt_ids) - 1 :])

    completions = [sample.completion.token_ids for sample in samples]
    targets = torch.from_numpy(np.concatenate(completions))
    numbers = torch.arange(len(targets)).split(list(map(len, completions)))  # of each sample's targets
    sorted_predictors, order = torch.from_numpy(np.concatenate(predictors)).sort(stable=True)
    order = torch.cat([numbers[number] for number in in_order])[order]
    return Pack(
        input_ids=torch.from_numpy(input_ids[:size]),
        positions=torch.from_numpy(positions[:size]),
        ends=torch.from_numpy(ends[:size]),
        predictors=sorted_predictors,
        targets=targets[order],
        places=order.argsort(),
    )


def padded(pack: Pack) -> Pack:
    """Pad to two or more whole blocks, since a compiled kernel is built anew for any other length.

    The added tokens see only themselves, and predict nothing.
    """
    size = len(pack.input_ids)
    added = torch.arange(size, max(2 * BLOCK, size + -size % BLOCK))
    return replace(
        pack,
        input_ids=pad(pack.input_ids, (0, len(added))),
        positions=pad(pack.positions, (0, len(added))),
        ends=torch.cat([pack.ends, added + 1]),
    )


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length
