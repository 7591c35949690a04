"""Show tables, in the terminal and in spreadsheets, and the progress of long work."""

import csv
import io
import sys
from collections.abc import Collection, Iterable, Sequence
from typing import Any, TypeVar

from tqdm import tqdm

Item = TypeVar("Item")
QUIET_SECONDS = 5


def table_text(
    rows: Iterable[Sequence[object]],
    header: Sequence[str] | None = None,
    right_aligned: Collection[int] = (),
    min_widths: Sequence[int] = (),
) -> str:
    """Align cells in plain columns, whatever the terminal's width. `right_aligned` holds column indices.

    `min_widths`, of the first columns, align a table that is printed a few rows at a time.
    """
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, show_header=False, pad_edge=False)
    for row in [header, *rows] if header else rows:
        table.add_row(*(Text(str(cell)) for cell in row))  # Text is never read as markup
    for index, column in enumerate(table.columns):
        column.justify = "right" if index in right_aligned else "left"
    for column, width in zip(table.columns, min_widths, strict=False):
        column.min_width = width
    output = io.StringIO()
    Console(file=output, width=sys.maxsize, height=1, color_system=None, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())


def csv_text(rows: Iterable[Iterable[Any]]) -> str:
    """Format rows as CSV. A cell that a spreadsheet would run as a formula gets a leading apostrophe."""
    safe = [
        [f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(tuple("=+-@")) else cell for cell in row]
        for row in rows
    ]
    output = io.StringIO()
    csv.writer(output, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n").writerows(safe)
    return output.getvalue()


def with_progress(items: Sequence[Item], label: str, unit: str) -> Iterable[Item]:
    return tqdm(items, label, unit=unit, delay=QUIET_SECONDS, mininterval=QUIET_SECONDS, leave=False)
