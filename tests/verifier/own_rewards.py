"""Rewards that a test names with verifier.reward."""

import os
import time
import zlib


def share_of_wanted(completion, problem):
    """From -1 to 2, by the share of the answer that is the row's digit."""
    assert isinstance(problem["digits"][0], int)
    return 3 * completion.count(str(problem["digits"][0])) / max(len(completion), 1) - 1


def constant(completion, problem):
    return 0.5


def unruly(completion, problem):
    if completion == "hang":
        time.sleep(3600)
    if completion == "die":
        os._exit(1)
    return {"nan": float("nan"), "text": "1", "none": None, "true": True}[completion]


def one_argument(completion):
    return 0


def length(completion, problem):
    return len(completion)


def like_a_coin(completion, problem):
    return zlib.crc32(f"{problem['question']}{completion}".encode()) % 2
