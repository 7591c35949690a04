"""Show the progress of long work on stderr. Short work shows nothing."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")
QUIET_SECONDS = 5


def with_progress(items: Sequence[Item], label: str, unit: str) -> Iterable[Item]:
    return tqdm(items, label, unit=unit, delay=QUIET_SECONDS, mininterval=QUIET_SECONDS, leave=False)
