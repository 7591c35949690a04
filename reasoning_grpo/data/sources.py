"""Where problems come from: the generator, the Hugging Face hub, or a file."""

import glob
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from reasoning_grpo.config.schema import DataConfig
from reasoning_grpo.data import columns, text_tables
from reasoning_grpo.data.text_tables import Row
from reasoning_grpo.data.word_problems import word_problems
from reasoning_grpo.errors import BadInput
from reasoning_grpo.verifier.extraction import last_box

GENERATED = ("word_problems:train", "word_problems:eval")
SUFFIXES = (*text_tables.SUFFIXES, ".parquet")
MAX_ROWS = 20_000_000
ROWS_TO_FIND_COLUMNS = 100  # a JSON row may leave a key out


def local_file(source: str) -> Path | None:
    """The file that a source names, or None for one that is generated or on the hub."""
    if source in GENERATED or source.startswith("hub:"):
        return None
    path = Path(source).expanduser()
    if not path.is_file():
        raise BadInput(f"{source} is not a file. Check the path, which is relative to {Path.cwd()}.")
    if path.suffix.lower() not in SUFFIXES:
        raise BadInput(f"{source}: unknown file type. Save it as one of {', '.join(SUFFIXES)}.")
    return path.absolute()


def read_rows(source: str) -> tuple[list[str], Iterator[Row]]:
    """The column names, and a stream of the rows."""
    rows = _stream(source)
    head = list(islice(rows, ROWS_TO_FIND_COLUMNS))
    if not head:
        raise BadInput(f"{source} has no rows.")
    return list(dict.fromkeys(name for _, row in head for name in row)), chain(head, rows)


def read_problems(source: str, data: DataConfig) -> Iterator[tuple[str, str]]:
    """(question, gold answer) for each row; either is empty if the row lacks it."""
    if source in GENERATED:
        yield from word_problems(source.partition(":")[2])
        return
    names, rows = read_rows(source)
    wanted: tuple[str, ...] = (data.question_column,) if data.question_column else columns.QUESTION_NAMES
    question = columns.find_column(names, wanted, source, "Set data.question_column.")
    wanted = (data.answer_column,) if data.answer_column else columns.ANSWER_NAMES
    if not data.answer_column and not columns.matching_columns(names, wanted):
        wanted = (*wanted, "solution")
    answer = columns.find_column(names, wanted, source, "Set data.answer_column.")
    # SVAMP and its like keep the story apart from the question.
    parts = [question] if data.question_column else [*columns.matching_columns(names, ["body"]), question]

    for place, row in rows:
        texts = [columns.cell_text(row.get(name), place, name) for name in parts]
        gold = columns.final_answer(columns.cell_text(row.get(answer), place, answer))
        if "solution" in columns.plain_name(answer):
            gold = last_box(gold) or gold
        yield " ".join(texts).strip() if texts[-1] else "", gold


def _stream(source: str) -> Iterator[Row]:
    path = local_file(source)
    try:
        is_text = path and path.suffix.lower() in text_tables.SUFFIXES
        rows = text_tables.text_rows(Path(source).expanduser()) if is_text else _dataset_rows(source, path)
        yield from islice(rows, MAX_ROWS)
        if next(rows, None):
            raise BadInput(f"{source} has over {MAX_ROWS:,} rows. Give a part of it.")
    except OSError as error:
        raise BadInput(f"Cannot read {source}: {error.strerror}.") from error


def _dataset_rows(source: str, parquet: Path | None) -> Iterator[Row]:
    import datasets  # slow to import

    datasets.logging.set_verbosity(datasets.logging.CRITICAL)  # it logs errors that it also raises
    *repository, split = source.split(":")[1:] or [""]
    if not parquet and len(repository) not in (1, 2):
        raise BadInput(f"{source}: write hub:REPOSITORY:SPLIT or hub:REPOSITORY:CONFIG:SPLIT.")
    try:
        # Streamed, so that one split is fetched and little of it is held.
        dataset: Any = (
            datasets.IterableDataset.from_parquet(glob.escape(str(parquet)), batch_size=1000)
            if parquet
            else datasets.load_dataset(*repository, split=split, streaming=True)
        )
        for number, row in enumerate(dataset, 1):
            yield f"{source}, row {number}", row
    except Exception as error:  # the hub's client, fsspec and Arrow each raise their own
        reason = str(error).strip().partition("\n")[0]
        fix = "Check that it is a Parquet file" if parquet else "Check the name and the network, or give a local file"
        raise BadInput(f"Cannot load {source}: {reason}\n{fix}.") from error
