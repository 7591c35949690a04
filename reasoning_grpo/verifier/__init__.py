"""Grade a completion against a reference (gold) answer, by the grading contract in docs/data.md."""

from functools import cache
from typing import NamedTuple

# Logged with every run. It goes up with any change that can alter a verdict.
CONTRACT_VERSION = 3


class Contract(NamedTuple):
    """What differs between the versions of the grading contract that the verifier can apply."""

    respells: bool  # accepts the equivalent spellings of spelling.py, such as Unicode symbols and font commands


@cache
def resolve_contract(version: int) -> Contract:
    return Contract(respells=version >= 3)
