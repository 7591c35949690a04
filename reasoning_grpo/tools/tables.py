"""Tables as CSV text that is safe to open."""

import csv
import io
from collections.abc import Iterable
from typing import Any


def csv_text(rows: Iterable[Iterable[Any]]) -> str:
    """A spreadsheet would run a name that starts like a formula, so that gets an apostrophe."""
    safe = [
        [f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(tuple("=+-@")) else cell for cell in row]
        for row in rows
    ]
    csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n").writerows(safe)
    return text.getvalue()
