"""Grade a completion against a reference (gold) answer, by the grading contract in docs/reference/grading.md."""

from functools import cache
from typing import NamedTuple

# Logged with every run. It goes up with any change that can alter a verdict.
CONTRACT_VERSION = 5


class Contract(NamedTuple):
    """What differs between the versions of the grading contract that the verifier can apply."""

    respells: bool  # accepts the equivalent spellings of spelling.py, such as Unicode symbols and font commands
    reads_forms: bool  # knows the forms of multiple_choice.py, forms.py and readings.py, such as "(C) 14" and "14th"
    knows_words: bool  # drops only the words of words.toml, and knows more forms, such as ①④ and {x | x > 2}


@cache
def resolve_contract(version: int) -> Contract:
    return Contract(respells=version >= 3, reads_forms=version >= 4, knows_words=version >= 5)
