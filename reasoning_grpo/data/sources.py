"""Read problems from the generator, the Hugging Face hub, or local files."""

import glob
import json
import re
import sys
from collections.abc import Callable, Iterator
from itertools import chain, islice, starmap
from pathlib import Path
from typing import Any, NamedTuple

from reasoning_grpo.config.schema import DataConfig
from reasoning_grpo.data import columns, options, text_tables
from reasoning_grpo.data.golds import find_gold, listed_answers
from reasoning_grpo.data.hidden_numbers import hidden_numbers
from reasoning_grpo.data.puzzles import puzzles
from reasoning_grpo.data.text_tables import SourceRow
from reasoning_grpo.data.word_problems import word_problems
from reasoning_grpo.errors import BadInput, first_line
from reasoning_grpo.files import user_path

GENERATORS = {"word_problems": word_problems, "puzzles": puzzles, "hidden_numbers": hidden_numbers}
GENERATED = [f"{name}:{split}" for name in GENERATORS for split in ("train", "eval")]
SET_QUESTION, SET_ANSWER = "Set data.question_column.", "Set data.answer_column."
MAX_ROWS = 20_000_000
ROWS_TO_FIND_COLUMNS = 100  # a JSON row may leave a key out
KINDS = (*text_tables.SUFFIXES, ".parquet", ".arrow")
NOT_DATA = re.compile(r"\..*|_.*|cache-.*|(?:state|dataset_infos?|dataset_dict)\.json")
SPLIT = re.compile(r"(?<![a-z])(?:train|test|validation|valid|val|dev|eval)(?![a-z])")


class RawProblem(NamedTuple):
    question: str
    answer: str
    fault: str | None = None  # why the row must be dropped
    columns: dict[str, Any] | None = None


def local_file(source: str) -> Path | None:
    """Return the file or folder that a source names, or None if the source is generated or on the hub."""
    if source in GENERATED or source.startswith("hub:"):
        return None
    path = user_path(source)
    data_files(path)
    return path.absolute()


def file_kind(path: Path) -> str:
    """Return a file's suffix, or for compressed text the suffix before .gz."""
    inner = Path(path.stem).suffix.lower()
    return inner if path.suffix.lower() == ".gz" and inner in text_tables.SUFFIXES else path.suffix.lower()


def data_files(path: Path) -> list[Path]:
    """Return the files of a local source: the file itself, or the shards in a folder."""
    if path.is_file():
        if file_kind(path) not in KINDS:
            raise BadInput(f"{path}: unknown file type. Save it as one of {', '.join(KINDS)}; text may be in .gz.")
        return [path]
    if not path.is_dir():
        raise BadInput(f"{path} is not a file or a folder. Check the path, which is relative to {Path.cwd()}.")
    inside = [file.relative_to(path) for depth in ("*", "*/*") for file in sorted(path.glob(depth))]
    found = [file for file in inside if file_kind(file) in KINDS and not any(map(NOT_DATA.fullmatch, file.parts))]
    if not found:
        raise BadInput(f"{path} holds no data file. Give a folder of {', '.join(KINDS)} files.")
    # Reading all of them would mix a test set into training, or read the same rows twice.
    for what, kinds in (
        ("splits", {split for file in found for split in SPLIT.findall(str(file).lower())}),
        ("folders", {str(file.parent) for file in found}),
        ("formats", set(map(file_kind, found))),
    ):
        if len(kinds) > 1:
            raise BadInput(
                f"{path} holds several {what} ({', '.join(sorted(kinds))[:200]}). Give one file, or a folder with one."
            )
    return [path / file for file in found]


def open_table(source: str) -> tuple[list[str], Iterator[SourceRow]]:
    """Return a source's column names and a stream of its rows."""
    rows = _stream(source)
    head = list(islice(rows, ROWS_TO_FIND_COLUMNS))
    if not head:
        raise BadInput(f"{source} has no rows.")
    return list(dict.fromkeys(name for _, row in head for name in columns.column_names(row))), chain(head, rows)


def read_problems(
    source: str, data: DataConfig, system: str | None = None, custom_reward: bool = False, whole_rows: bool = False
) -> Iterator[RawProblem]:
    """Yield a problem for each row.

    A custom reward needs no reference answer, and gets the other columns too. An environment gets `whole_rows`.
    """
    if source in GENERATED:
        name, _, split = source.partition(":")
        yield from starmap(RawProblem, GENERATORS[name](split))
        return
    names, rows = open_table(source)
    questions, appended = _question_columns(source, names, data)
    unread_options = [] if appended else options.option_columns(names)
    answers = _answer_columns(source, names, data, custom_reward)
    is_solution = any("solution" in columns.plain_name(name) for name in answers)
    # SVAMP and its like keep the story apart from the question.
    stories = [] if data.question_column else columns.matching_columns(names, ["body"])

    for place, row in rows:
        asked = {name: columns.question_text(row, place, name, system) for name in questions}
        question = columns.agreed_text(asked, place, SET_QUESTION)
        if question and stories:
            question = " ".join(
                [*(columns.cell_text(row.get(name), place, name) for name in stories), question]
            ).strip()
        if unread_options and options.are_left_out(question, row, unread_options):
            _warn_of_options(place, questions[0], unread_options)
            unread_options = []
        if question and appended:
            answer = "" if custom_reward else _gold(row, place, answers, is_solution)[0]
            question = options.with_options(question, options.options_of(row, place, appended), answer, place)
        if custom_reward:
            problem = _with_columns(question, row, place, questions, answers)
        else:
            gold, fault = _gold(row, place, answers, is_solution)
            problem = RawProblem(question, gold, fault if question else "missing question")
        yield problem._replace(columns=text_tables.as_json_values(row)) if whole_rows else problem


def _gold(row: dict[str, Any], place: str, answers: list[str], is_solution: bool) -> tuple[str, str | None]:
    lists = {name: listed_answers(columns.cell(row, name)) for name in answers}
    if any(len(values) > 1 for values in lists.values()):  # they could be parts or alternatives
        return "", "several listed answers"
    texts = {name: columns.cell_text(values[0], place, name) for name, values in lists.items() if values}
    return find_gold(columns.agreed_text(texts, place, SET_ANSWER), is_solution)


def _warn_of_options(place: str, question: str, unread: list[str]) -> None:
    print(
        f"Warning: {place} has options in the column {', '.join(map(repr, unread))}, which the model will not see. "
        f"To put them in the prompt, set data.question_column={'+'.join([question, *unread])}",
        file=sys.stderr,
    )


def _question_columns(source: str, names: list[str], data: DataConfig) -> tuple[list[str], list[str]]:
    """Return the columns that hold the question, and those of the options to append to it."""
    if given := data.question_column:
        first, *others = [given] if columns.matching_columns(names, [given]) else given.split("+")
        appended = [columns.find_column(names, [name], source, SET_QUESTION) for name in others]
        return columns.find_columns(names, [first], source, SET_QUESTION), appended
    # Beside a question, a chat usually repeats it with its solution.
    found = columns.matching_columns(names, columns.QUESTION_NAMES)
    return found or columns.find_columns(names, [*columns.QUESTION_NAMES, "messages"], source, SET_QUESTION), []


def _answer_columns(source: str, names: list[str], data: DataConfig, optional: bool) -> list[str]:
    if data.answer_column:
        return columns.find_columns(names, [data.answer_column], source, SET_ANSWER)
    for usual in (columns.ANSWER_NAMES, [columns.VERL_ANSWER], ["solution"]):
        if found := columns.matching_columns(names, usual):
            return found
    fix = f"{SET_ANSWER} None is needed with verifier.reward, or with an environment that has `get_reward`."
    return [] if optional else columns.find_columns(names, [*columns.ANSWER_NAMES, "solution"], source, fix)


def _with_columns(
    question: str, row: dict[str, Any], place: str, questions: list[str], answers: list[str]
) -> RawProblem:
    others = text_tables.as_json_values({name: value for name, value in row.items() if name not in questions})
    value = columns.cell(row, answers[0]) if answers else None
    is_nested = isinstance(value, list | dict)
    answer = (
        json.dumps(text_tables.as_json_values(value)) if is_nested else columns.cell_text(value, place, "the answer")
    )
    return RawProblem(question, answer, None if question else "missing question", others)


def _stream(source: str) -> Iterator[SourceRow]:
    path = user_path(source) if local_file(source) else None
    try:
        rows = chain.from_iterable(map(_file_rows, data_files(path))) if path else _hub_rows(source)
        yield from islice(rows, MAX_ROWS)
        if next(rows, None):
            raise BadInput(f"{source} has over {MAX_ROWS:,} rows. Give a part of it.")
    except OSError as error:
        raise BadInput(f"Cannot read {source}: {error.strerror}.") from error


def _file_rows(path: Path) -> Iterator[SourceRow]:
    if (kind := file_kind(path)) in text_tables.SUFFIXES:
        return text_tables.text_rows(path, kind)
    if kind == ".arrow":
        return _dataset_rows(path, lambda datasets: datasets.IterableDataset.from_file(str(path)), "Save it again")
    pattern = glob.escape(str(path.absolute()))
    return _dataset_rows(
        path,
        lambda datasets: datasets.IterableDataset.from_parquet(pattern, batch_size=1000),
        "Check that it is a Parquet file",
    )


def _hub_rows(source: str) -> Iterator[SourceRow]:
    *repository, split = source.split(":")[1:] or [""]
    if len(repository) not in (1, 2):
        raise BadInput(f"{source}: write hub:REPOSITORY:SPLIT or hub:REPOSITORY:CONFIG:SPLIT.")
    fix = "Check the name and the network, or give a local file"
    return _dataset_rows(source, lambda datasets: datasets.load_dataset(*repository, split=split, streaming=True), fix)


def _dataset_rows(source: str | Path, stream: Callable[[Any], Any], fix: str) -> Iterator[SourceRow]:
    """Stream rows through `datasets`, so that only one split is fetched and little of it is in memory."""
    import datasets  # slow to import

    datasets.logging.set_verbosity(datasets.logging.CRITICAL)  # it logs errors that it also raises
    try:
        for number, row in enumerate(stream(datasets), 1):
            yield SourceRow(f"{source}, row {number}", row)
    except Exception as error:  # the hub's client, fsspec and Arrow each raise their own
        reason = first_line(error)
        raise BadInput(f"Cannot load {source}: {reason}\n{fix}.") from error
