"""The layout of a run's folder, and the records in it."""

import json
import tempfile
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from reasoning_grpo.config import Config
from reasoning_grpo.errors import BadInput
from reasoning_grpo.records import Group

FORMAT_VERSION = 1


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def create(cls, config: Config) -> Self:
        try:
            if config.output_dir:
                path = Path(config.output_dir).expanduser()
                path.mkdir(parents=True, exist_ok=True)
            else:
                Path("results").mkdir(exist_ok=True)
                path = Path(
                    tempfile.mkdtemp(prefix=f"{config.benchmark}-{time.strftime('%Y%m%d-%H%M%S')}-", dir="results")
                )
                path.chmod(path.parent.stat().st_mode)
            folder = cls(path.absolute())
            folder.log.touch(exist_ok=False)  # of two runs that race for one folder, one fails here
        except OSError as error:
            raise BadInput(f"output_dir: cannot create {error.filename}: {error.strerror}. Choose another.") from error
        return folder

    @staticmethod
    def require_unused(config: Config) -> None:
        path = Path(config.output_dir).expanduser() if config.output_dir else None
        if path and path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise BadInput(f"output_dir: {path} already exists, and is never overwritten. Choose a new folder.")

    @property
    def log(self) -> Path:
        return self.path / "result.txt"

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    def rollouts(self, step: int) -> Path:
        return self.path / "rollouts" / f"step_{step:06}.jsonl"

    def evaluation(self, step: int) -> Path:
        return self.path / "evals" / f"step_{step:06}.jsonl"

    def trace(self, step: int) -> Path:
        return self.path / "traces" / f"step_{step:06}.json"


def append_rows(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    path.parent.mkdir(exist_ok=True)
    with path.open("a", encoding="utf-8") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def rollout_rows(groups: Sequence[Group]) -> Iterable[dict[str, Any]]:
    for group in groups:
        yield _problem_fields(group) | {
            "draw": group.draw,
            "completions": [candidate.text for candidate in group.candidates],
            "lengths": [len(candidate.completion.token_ids) for candidate in group.candidates],
            "verdicts": [candidate.verdict for candidate in group.candidates],
            "rewards": group.rewards,
            "chosen": group.chosen,
            "advantages": group.advantages,
            "rescued": group.rescued,
        }


def evaluation_rows(answers: Sequence[Group]) -> Iterable[dict[str, Any]]:
    for group in answers:
        (answer,) = group.candidates
        yield _problem_fields(group) | {
            "completion": answer.text,
            "verdict": answer.verdict,
            "correct": bool(answer.reward),
        }


def _problem_fields(group: Group) -> dict[str, Any]:
    problem = group.problem
    return {
        "id": problem.id,
        "question": problem.question,
        "answer": problem.answer,
        "weights_version": group.weights_version,
    }
