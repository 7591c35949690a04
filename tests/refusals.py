"""Refusals of bad input, told apart by their config key and not by their wording."""

from contextlib import contextmanager

import pytest

from reasoning_grpo.errors import BadInput


@contextmanager
def refused(key):
    """Expect BadInput that blames this key."""
    with pytest.raises(BadInput) as refusal:
        yield
    assert refusal.value.key == key, refusal.value
