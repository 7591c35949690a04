"""The one-off, untimed work that turns sources into prepared problems."""

import hashlib
import json
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path

from tqdm import tqdm

from reasoning_grpo.config import Config
from reasoning_grpo.config.schema import DataConfig
from reasoning_grpo.data.prepared import FORMAT_VERSION, PreparedData, bare_answer, problem_id
from reasoning_grpo.data.sources import GENERATED, local_file, read_problems
from reasoning_grpo.errors import BadInput
from reasoning_grpo.models.files import declares_bos
from reasoning_grpo.records import Problem, Verdict
from reasoning_grpo.verifier import CONTRACT_VERSION
from reasoning_grpo.verifier.grading import Verifier

GOLDS_AT_A_TIME = 1000


def locate_data(config: Config, model_folder: Path) -> PreparedData:
    """The folder is named after all that decides its contents, so it cannot be stale."""
    data = config.data
    sources = [_identity(source, data) for source in (data.train, data.eval) if source]
    tokenizer = [_digest(path) for name in ("tokenizer*", "chat_template*") for path in sorted(model_folder.glob(name))]
    settings = data.model_dump(exclude={"train", "eval", "train_sha256", "eval_sha256"})
    recipe = [
        FORMAT_VERSION,
        CONTRACT_VERSION,
        sources,
        tokenizer,
        settings,
        dict(config.prompt),
        dict(config.verifier),
        *(["bos"] if declares_bos(model_folder) else []),  # release 0.1 counted such prompts a token short
    ]
    root = Path(os.environ.get("REASONING_GRPO_DATA") or Path.home() / ".cache" / "reasoning-grpo")
    return PreparedData(root.absolute() / hashlib.sha256(json.dumps(recipe).encode()).hexdigest()[:16])


def prepare_data(config: Config, model_folder: Path, destination: PreparedData) -> None:
    from reasoning_grpo.models.tokens import Tokens  # slow to import, and needless once the data is prepared

    data, encode = config.data, Tokens(model_folder, config).prompt_ids
    dropped: dict[str, Counter[str]] = {"train": Counter(), "eval": Counter()}
    train = _distinct_problems(data.train, config, dropped["train"])
    held_out = _distinct_problems(data.eval, config, dropped["eval"]) if data.eval else {}
    if shared := train.keys() & held_out.keys():
        raise BadInput(
            f"data.train and data.eval overlap in {len(shared)} problems, "
            f"such as {train[min(shared)].question[:80]!r}. "
            "Remove them from one, or set data.eval=null to split data.train by problem."
        )

    with Verifier(config.system.verifier_workers) as verifier:
        training = _usable(data.train, train.values(), config, encode, verifier, dropped["train"])
        if data.eval:
            evaluation = _usable(data.eval, held_out.values(), config, encode, verifier, dropped["eval"])
        elif len(training) > data.holdout:
            evaluation, training = training[: data.holdout], training[data.holdout :]
        else:
            raise BadInput(
                f"data.holdout={data.holdout} leaves none of {len(training)} problems to train on. Lower it."
            )

    destination.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=destination.folder) as scratch:
        counts = {split: dict(reasons) for split, reasons in dropped.items()}
        PreparedData(Path(scratch)).save({"train": training, "eval": evaluation[: data.eval_limit]}, counts)
        for name in ("train.jsonl", "eval.jsonl", "manifest.json"):  # the manifest marks it complete
            (Path(scratch) / name).replace(destination.folder / name)


def _distinct_problems(source: str, config: Config, dropped: Counter[str]) -> dict[str, Problem]:
    problems: dict[str, Problem] = {}
    conflicting = set()
    for question, answer in _progress(read_problems(source, config.data), "Reading rows"):
        if not question or not answer:
            dropped["missing answer" if question else "missing question"] += 1
            continue
        problem = Problem(problem_id(question), question, answer)
        if known := problems.get(problem.id):
            dropped["duplicate"] += 1
            if bare_answer(known.answer).split() != bare_answer(answer).split():
                conflicting.add(problem.id)
            problem = min(known, problem, key=lambda one: (one.question, one.answer))  # whatever the row order
        problems[problem.id] = problem
    for key in conflicting:
        dropped["conflicting answers"] += 1
        del problems[key]
    return problems


def _usable(
    source: str,
    problems: Iterable[Problem],
    config: Config,
    encode: Callable[[str], list[int]],
    verifier: Verifier,
    dropped: Counter[str],
) -> list[Problem]:
    """Those that fit and can be graded, in the order of their ids: a shuffle that needs no seed."""
    extraction, limit = config.verifier.extract, config.data.max_prompt_tokens
    remaining = iter(_progress(sorted(problems, key=lambda problem: problem.id), "Checking problems"))
    gradable: dict[str, bool] = {}
    usable = []
    while batch := list(islice(remaining, GOLDS_AT_A_TIME)):
        golds = list({problem.answer for problem in batch if problem.answer not in gradable})
        cases = [(gold, f"\\boxed{{{gold}}}" if extraction == "boxed" else gold) for gold in golds]
        for gold, verdict in zip(golds, verifier.grade(cases, extraction), strict=True):
            gradable[gold] = verdict is Verdict.CORRECT
        for problem in batch:
            if len(encode(problem.question)) > limit:
                dropped["over-long prompt"] += 1
            elif not gradable[problem.answer]:
                dropped["gold answer fails against itself"] += 1
            else:
                usable.append(problem)
    if not usable:
        raise BadInput(f"{source} has no usable problem. Dropped: {describe_dropped(dropped)}.")
    return usable


def describe_dropped(dropped: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in sorted(dropped.items())) or "none"


def _progress(items: Iterable, label: str) -> Iterable:
    return tqdm(items, label, unit="", unit_scale=True, delay=2, mininterval=0.2 if sys.stderr.isatty() else 5)


def _identity(source: str, data: DataConfig) -> object:
    if source in GENERATED:
        return list(read_problems(source, data))
    return _digest(path) if (path := local_file(source)) else source


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
