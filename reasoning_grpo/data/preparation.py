"""Turn sources into prepared problems. This runs once, and is not timed."""

import hashlib
import json
import os
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path

from tqdm import tqdm

from reasoning_grpo.config import Config
from reasoning_grpo.config.schema import DataConfig
from reasoning_grpo.data.duplicates import near_duplicates, question_key, without_spacing
from reasoning_grpo.data.golds import gold_fault, rounded_fraction
from reasoning_grpo.data.prepared import FILES, FORMAT_VERSION, SPLITS, PreparedData, bare_answer, problem_id
from reasoning_grpo.data.sources import GENERATED, data_files, local_file, read_problems
from reasoning_grpo.environments.classes import has_custom_reward, tool_schemas
from reasoning_grpo.errors import BadInput
from reasoning_grpo.files import file_sha256
from reasoning_grpo.records import Problem
from reasoning_grpo.verifier import CONTRACT_VERSION

TOKENIZER_BATCH = 1000
FORMAT_INSTRUCTION = re.compile(
    r"Answer:(?=\s*\S)|\\boxed|####|<answer>|(?:last|final) line of your|(?:put|give|output) (?:your|the) final answer"
)
NO_COLUMNS: dict[str, object] = {}  # shared, since a million empty ones would take 64 MB


def locate_data(config: Config, model_folder: Path) -> PreparedData:
    """Return the cache folder. Its name is a hash of everything that decides its contents, so it is never stale."""
    data = config.data
    sources = [_identity(source, data) for source in (data.train, data.eval) if source]
    tokenizer = [
        file_sha256(path) for name in ("tokenizer*", "chat_template*") for path in sorted(model_folder.glob(name))
    ]
    settings = data.model_dump(exclude={"train", "eval", "train_sha256", "eval_sha256"})
    recipe = [
        FORMAT_VERSION,
        CONTRACT_VERSION,
        sources,
        tokenizer,
        settings,
        dict(config.prompt),
        config.verifier.extract,
        _has_custom_reward(config),
    ]
    if config.environment.name:
        recipe.append(tool_schemas(config.environment.name))
    root = Path(os.environ.get("REASONING_GRPO_DATA") or Path.home() / ".cache" / "reasoning-grpo")
    return PreparedData(root.absolute() / hashlib.sha256(json.dumps(recipe).encode()).hexdigest()[:16])


def prepare_data(config: Config, model_folder: Path, destination: PreparedData) -> None:
    from reasoning_grpo.models.tokens import Tokens  # slow to import, and needless once the data is prepared

    data, tokens = config.data, Tokens(model_folder, config, tool_schemas(config.environment.name))
    dropped: dict[str, Counter[str]] = {"train": Counter(), "eval": Counter()}
    train = _distinct_problems(data.train, config, dropped["train"])
    held_out = _distinct_problems(data.eval, config, dropped["eval"]) if data.eval else {}
    if shared := train.keys() & held_out.keys():
        raise BadInput(
            f"data.train and data.eval overlap in {len(shared)} problems, "
            f"such as {train[min(shared)].question[:80]!r}. "
            "Remove them from one, or set data.eval=null to split data.train by problem."
        )

    training = _usable(data.train, train.values(), config, tokens.prompt_lengths, dropped["train"])
    if data.eval:
        evaluation = _usable(data.eval, held_out.values(), config, tokens.prompt_lengths, dropped["eval"])
    elif len(training) > data.holdout:
        evaluation, training = training[: data.holdout], training[data.holdout :]
    else:
        raise BadInput(f"data.holdout={data.holdout} leaves none of {len(training)} problems to train on. Lower it.")

    _warn_of_format_instructions(training)
    _warn_of_unknown_words(training[:TOKENIZER_BATCH], tokens.can_spell)
    if not config.verifier.reward:
        _warn_of_rounded_answers([*training, *evaluation])
    destination.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=destination.folder) as scratch:
        counts = {split: dict(reasons) for split, reasons in dropped.items()}
        PreparedData(Path(scratch)).save({"train": training, "eval": evaluation[: data.eval_limit]}, counts)
        for name in FILES:
            (Path(scratch) / name).replace(destination.folder / name)


def _has_custom_reward(config: Config) -> bool:
    return has_custom_reward(config.verifier.reward, config.environment.name)


def _distinct_problems(source: str, config: Config, dropped: Counter[str]) -> dict[bytes, Problem]:
    problems: dict[bytes, Problem] = {}
    conflicting = set()
    rows = read_problems(
        source, config.data, config.prompt.system, _has_custom_reward(config), bool(config.environment.name)
    )
    for question, answer, fault, others in _progress(rows, "Reading rows"):
        if fault:
            dropped[fault] += 1
            continue
        problem = Problem(problem_id(question), question, answer, others or NO_COLUMNS)
        key = question_key(question)
        if known := problems.get(key):
            dropped["duplicate"] += 1
            if without_spacing(bare_answer(known.answer)) != without_spacing(bare_answer(answer)):
                conflicting.add(key)
            # Keep the same duplicate whatever the order of the rows.
            problem = min(known, problem, key=lambda kept: (kept.question, kept.answer, repr(kept.columns)))
        problems[key] = problem
    for key in conflicting:
        dropped["conflicting answers"] += 1
        del problems[key]
    return problems


def _usable(
    source: str,
    problems: Iterable[Problem],
    config: Config,
    lengths: Callable[[list[str]], list[int]],
    dropped: Counter[str],
) -> list[Problem]:
    """Return the problems that fit and can be graded, sorted by id, which is a shuffle that needs no seed."""
    remaining = iter(_progress(sorted(problems, key=lambda problem: problem.id), "Checking problems"))
    fault_of = lru_cache(2**16)(partial(gold_fault, extraction=config.verifier.extract))
    usable, needs_gold = [], not _has_custom_reward(config)
    while batch := list(islice(remaining, TOKENIZER_BATCH)):
        for problem, length in zip(batch, lengths([problem.question for problem in batch]), strict=True):
            if length > config.data.max_prompt_tokens:
                dropped["over-long prompt"] += 1
            elif needs_gold and (fault := fault_of(problem.answer)):
                dropped[fault] += 1
            else:
                usable.append(problem)
    if not usable:
        raise BadInput(f"{source} has no usable problem. Dropped: {describe_dropped(dropped)}.")
    return usable


def _warn_of_format_instructions(problems: list[Problem]) -> None:
    found = [match[0] for problem in problems if (match := FORMAT_INSTRUCTION.search(problem.question))]
    if len(found) > len(problems) / 2:
        print(
            f"Warning: {len(found):,} of {len(problems):,} questions carry a format instruction of their own, such as "
            f"{found[0]!r}. The verifier may find no answer in a completion that follows it. Remove it, or make "
            "prompt.template and verifier.extract agree with it.",
            file=sys.stderr,
        )


def _warn_of_unknown_words(problems: list[Problem], can_spell: Callable[[str], bool]) -> None:
    if unreadable := [problem.question for problem in problems if not can_spell(problem.question)]:
        print(
            f"Warning: {len(unreadable):,} of the first {len(problems):,} questions have words that the model's "
            f"tokenizer lacks, such as {unreadable[0][:80]!r}. The model cannot read those. Use a model that can.",
            file=sys.stderr,
        )


def _warn_of_rounded_answers(problems: list[Problem]) -> None:
    if rounded := [problem.answer for problem in problems if rounded_fraction(problem.answer) is not None]:
        print(
            f"Warning: {len(rounded):,} of {len(problems):,} reference answers seem to be rounded, such as "
            f"{rounded[0]} for {rounded_fraction(rounded[0])}. The exact answer is graded as wrong there. "
            "Write them as fractions, unless their questions ask for rounding.",
            file=sys.stderr,
        )


def describe_data(data: PreparedData, hashes: bool) -> str:
    manifest = data.manifest()
    lines = []
    for split in SPLITS:
        dropped = describe_dropped(manifest["dropped"][split])
        line = f"{split}: {manifest[split]['problems']:,} problems; rows dropped: {dropped}"
        if hashes:
            line += f"; SHA-256 {manifest[split]['sha256']}"
        lines.append(line)
    return "\n".join(lines)


def describe_near_duplicates(data: PreparedData) -> str:
    held_out = data.load("eval")
    found = near_duplicates(held_out, _progress(data.load("train"), "Finding near-duplicates"))
    example = f", such as {found[0].question[:80]!r}" if found else ""
    return f"Near-duplicates: {len(found):,} of {len(held_out):,} eval problems have one in train{example}"


def describe_dropped(dropped: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in sorted(dropped.items())) or "none"


def _progress(items: Iterable, label: str) -> Iterable:
    return tqdm(items, label, unit="", unit_scale=True, delay=2, mininterval=0.2 if sys.stderr.isatty() else 5)


def _identity(source: str, data: DataConfig) -> object:
    if source in GENERATED:
        return list(read_problems(source, data))
    return list(map(file_sha256, data_files(path))) if (path := local_file(source)) else source
