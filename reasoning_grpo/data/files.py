"""The files that a local source stands for: itself, or the shards in a folder."""

import re
from pathlib import Path

from reasoning_grpo.data import text_tables
from reasoning_grpo.errors import BadInput

KINDS = (*text_tables.SUFFIXES, ".parquet", ".arrow")
NOT_DATA = re.compile(r"\..*|_.*|cache-.*|(?:state|dataset_infos?|dataset_dict)\.json")
SPLIT = re.compile(r"(?<![a-z])(?:train|test|validation|valid|val|dev|eval)(?![a-z])")


def file_kind(path: Path) -> str:
    """Its suffix, or for compressed text the one before .gz."""
    inner = Path(path.stem).suffix.lower()
    return inner if path.suffix.lower() == ".gz" and inner in text_tables.SUFFIXES else path.suffix.lower()


def data_files(path: Path) -> list[Path]:
    if path.is_file():
        if file_kind(path) not in KINDS:
            raise BadInput(f"{path}: unknown file type. Save it as one of {', '.join(KINDS)}; text may be in .gz.")
        return [path]
    if not path.is_dir():
        raise BadInput(f"{path} is not a file or a folder. Check the path, which is relative to {Path.cwd()}.")
    inside = [file.relative_to(path) for depth in ("*", "*/*") for file in sorted(path.glob(depth))]
    found = [one for one in inside if file_kind(one) in KINDS and not any(map(NOT_DATA.fullmatch, one.parts))]
    if not found:
        raise BadInput(f"{path} holds no data file. Give a folder of {', '.join(KINDS)} files.")
    # Reading all of them would mix a test set into training, or read the same rows twice.
    for what, kinds in (
        ("splits", {split for one in found for split in SPLIT.findall(str(one).lower())}),
        ("folders", {str(one.parent) for one in found}),
        ("formats", set(map(file_kind, found))),
    ):
        if len(kinds) > 1:
            raise BadInput(
                f"{path} holds several {what} ({', '.join(sorted(kinds))[:200]}). Give one file, or a folder with one."
            )
    return [path / one for one in found]
