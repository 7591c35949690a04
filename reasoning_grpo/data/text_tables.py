"""Read the rows of JSON Lines, JSON and CSV files, keeping every value as it was written.

The readers in `datasets` infer types, which turns 007 into 7, 2.50 into 2.5 and NA into nothing,
and their errors name no row.
"""

import csv
import gzip
import json
import math
import re
import zlib
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from reasoning_grpo.errors import BadInput

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv")
MAX_LINE_CHARACTERS = 2**28  # a JSON array is read whole, and may be one line
MAX_BLANK_LINES = 2**21  # a spreadsheet may save all its million rows
DELIMITERS = {".csv": ",;\t", ".tsv": "\t;"}  # the first is the default; spreadsheets write the others too
SNIFFED_CHARACTERS = 10_000  # csv.Sniffer takes quadratic time on some text


class SourceRow(NamedTuple):
    place: str  # the file and the line, for error messages
    values: dict[str, Any]


class _Number(str):
    """A JSON number, as it was written."""


_decode_json = json.JSONDecoder(parse_int=_Number, parse_float=_Number, parse_constant=lambda _: None).decode


def text_rows(path: Path, kind: str) -> Iterator[SourceRow]:
    try:
        yield from _csv_rows(path, DELIMITERS[kind]) if kind in DELIMITERS else _json_rows(path)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise BadInput(f"{path} is not a whole gzip file ({error}). Download or compress it again.") from error


def as_json_values(value: Any) -> Any:
    """Convert a value for JSON: numbers become numbers again, and types that JSON lacks become text."""
    if isinstance(value, dict):
        return {str(name): as_json_values(member) for name, member in value.items()}
    if isinstance(value, list | tuple):
        return list(map(as_json_values, value))
    if isinstance(value, _Number):
        value = json.loads(value)
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value if isinstance(value, str | int | float | None) else str(value)


def _lines(path: Path, newline: str = "\n") -> Iterator[str]:
    """Yield a file's lines, within the size limits. With newline="", a lone CR also ends a line."""
    open_file = gzip.open if path.suffix.lower() == ".gz" else open
    number = blank_lines = 0
    try:
        with open_file(path, "rt", encoding="utf-8", newline=newline) as file:
            while line := file.readline(MAX_LINE_CHARACTERS):
                number += 1
                if len(line) == MAX_LINE_CHARACTERS:
                    raise BadInput(
                        f"{path}, line {number}: over 256 MiB. Save it as JSON Lines, with one row per line."
                    )
                if not line.strip(" \t\r\n,;"):
                    blank_lines += 1
                if blank_lines > MAX_BLANK_LINES and blank_lines > 0.9 * number:
                    raise BadInput(f"{path} has over {MAX_BLANK_LINES:,} blank lines, and little else. Remove them.")
                yield line.removeprefix("\ufeff")  # concatenated files have a byte-order mark at each joint
    except UnicodeDecodeError as error:
        number += 1 + error.object.count(b"\n", 0, error.start)  # the decoder reads ahead of the last line
        raise BadInput(f"{path}, line {number}: not UTF-8 text. Save the file as UTF-8.") from error


def _json_rows(path: Path) -> Iterator[SourceRow]:
    first = next((line for line in _lines(path) if line.strip()), "")
    if first.lstrip().startswith("["):
        if any(size > MAX_LINE_CHARACTERS for size in accumulate(map(len, _lines(path)))):
            raise BadInput(f"{path} is a JSON array of over 256 MiB. Save it as JSON Lines, with one row per line.")
        rows = ((f"row {number}", row) for number, row in enumerate(_parse(path, 1, "".join(_lines(path))), 1))
    else:
        numbered = enumerate(_lines(path), 1)
        rows = ((f"line {number}", _parse(path, number, line.rstrip())) for number, line in numbered if line.strip())
    for place, row in rows:
        if not isinstance(row, dict):
            raise BadInput(f'{path}, {place}: a row must be an object, such as {{"answer": "4", ...}}.')
        yield SourceRow(f"{path}, {place}", row)


def _parse(path: Path, first_line: int, text: str) -> Any:
    try:
        return _decode_json(text)
    except json.JSONDecodeError as error:
        raise BadInput(
            f"{path}, line {first_line + error.lineno - 1}: not valid JSON ({error.msg}, column {error.colno}). "
            "Write one object per line, or one array of objects."
        ) from error
    except RecursionError as error:
        raise BadInput(f"{path}, line {first_line}: nested too deeply to be a row.") from error


def _csv_rows(path: Path, delimiters: str) -> Iterator[SourceRow]:
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    first = next((line for line in _lines(path, newline="") if line.strip()), "")
    declared = re.match(r'"?sep=([^\r\n])"?[,;]*[\r\n]', first, re.IGNORECASE)  # Excel's own first line
    delimiter = declared[1] if declared else _sniff_delimiter(first, delimiters)
    if "," not in delimiters and "," in first and delimiter not in first:
        raise BadInput(f"{path} has commas and no tabs in its header. If it is comma-separated, rename it to .csv.")
    reader = csv.reader(_lines(path, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True)
    header: list[str] = []
    try:
        for cells in reader:
            place = f"{path}, line {reader.line_num}"
            if not "".join(cells).strip():
                continue
            if declared:
                declared = None
            elif not header:
                header = cells
                named = [name for name in header if name.strip()]
                if len(set(named)) < len(named):
                    raise BadInput(f"{place}: a column's name is repeated. Rename one.")
            elif "".join(cells[len(header) :]).strip():
                raise BadInput(
                    f"{place}: {len(cells)} values under {len(header)} column names. The first row must name "
                    f"the columns, and a value that holds {delimiter!r} must be in double quotes."
                )
            elif delimiter == ";" and (number := next(filter(_has_decimal_comma, cells), None)):
                raise BadInput(f"{place}: the comma in {number} may be a decimal point. Write it without one.")
            else:
                yield SourceRow(place, dict(zip(header, cells, strict=False)))
    except csv.Error as error:
        raise BadInput(f"{path}, line {reader.line_num}: not valid CSV ({error}). Check the quotes.") from error


def _sniff_delimiter(header_line: str, delimiters: str) -> str:
    """Find the delimiter from the header alone, since questions are full of commas and semicolons."""
    sniffer = csv.Sniffer()
    # By default it would prefer a comma inside one column's name to the semicolons between all of them.
    sniffer.preferred = sorted(delimiters, key=header_line.count, reverse=True)
    try:
        return sniffer.sniff(header_line[:SNIFFED_CHARACTERS].rstrip("\r\n"), delimiters).delimiter
    except csv.Error:  # a single column
        return delimiters[0]


def _has_decimal_comma(cell: str) -> bool:
    return bool(re.fullmatch(r"-?[\d.]+,\d+", cell.strip()))
