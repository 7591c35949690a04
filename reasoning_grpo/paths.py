"""Paths as users type them."""

import os.path
from pathlib import Path


def user_path(text: str) -> Path:
    """With ~ for a home folder. As in a shell, the name of a user who does not exist stays as it is."""
    return Path(os.path.expanduser(text))  # noqa: PTH111, since pathlib's would raise
