"""Prepared problems on disk, and the hashes that identify them."""

import hashlib
import json
import re
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from reasoning_grpo.config.schema import DataConfig
from reasoning_grpo.errors import BadInput
from reasoning_grpo.records import Problem
from reasoning_grpo.verifier import CONTRACT_VERSION

FORMAT_VERSION = 1
FILES = ("train.jsonl", "eval.jsonl", "manifest.json")  # the manifest comes last, and marks them complete
Split = Literal["train", "eval"]
SPLITS: tuple[Split, ...] = ("train", "eval")
_SPREADSHEET_NUMBER = re.compile(r"-?(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.\d+)?")


def problem_id(question: str) -> str:
    """Hash a question, ignoring case and the width of its spaces. The ids decide the order, so they cannot change."""
    return hashlib.sha256(" ".join(question.casefold().split()).encode()).hexdigest()[:20]


def bare_answer(answer: str) -> str:
    """Remove what a spreadsheet may add to a number, so that 1,250 and 1250.0 hash like 1250."""
    return answer.replace(",", "").removesuffix(".0") if _SPREADSHEET_NUMBER.fullmatch(answer) else answer


def problems_sha256(problems: Iterable[Problem]) -> str:
    digest = hashlib.sha256()
    for problem in problems:
        row = [problem.question, bare_answer(problem.answer), *([problem.columns] if problem.columns else [])]
        digest.update((json.dumps(row, sort_keys=True) if problem.columns else json.dumps(row)).encode() + b"\n")
    return digest.hexdigest()


def _line(problem: Problem) -> str:
    row = {"id": problem.id, "question": problem.question, "answer": problem.answer}
    return json.dumps(row | ({"columns": problem.columns} if problem.columns else {})) + "\n"


@dataclass(frozen=True)
class PreparedData:
    folder: Path

    @property
    def exists(self) -> bool:
        return (self.folder / "manifest.json").exists()

    def manifest(self) -> dict[str, Any]:
        return json.loads((self.folder / "manifest.json").read_bytes())

    def file(self, split: Split) -> Path:
        return self.folder / f"{split}.jsonl"

    def load(self, split: Split) -> list[Problem]:
        with self.file(split).open("rb") as file:
            return [Problem(**json.loads(line)) for line in file]

    def save(self, problems: dict[Split, list[Problem]], dropped: dict[str, dict[str, int]]) -> None:
        manifest: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "verifier_version": CONTRACT_VERSION,
            "dropped": dropped,
        }
        for split in SPLITS:
            with self.file(split).open("w", encoding="utf-8") as file:
                file.writelines(map(_line, problems[split]))
            manifest[split] = {"problems": len(problems[split]), "sha256": problems_sha256(problems[split])}
        (self.folder / "manifest.json").write_text(json.dumps(manifest, indent=2) + "\n")

    def copy_to(self, other: "PreparedData") -> None:
        other.folder.mkdir(exist_ok=True)
        for name in FILES:
            shutil.copyfile(self.folder / name, other.folder / name)

    def require_intact(self) -> None:
        try:
            intact = all(problems_sha256(self.load(split)) == self.manifest()[split]["sha256"] for split in SPLITS)
        except (OSError, ValueError, TypeError, KeyError):
            intact = False
        if not intact:
            raise BadInput(
                f"The problems in {self.folder} changed after they were prepared. Run `reasoning-grpo prepare` again."
            )

    def pin_mismatches(self, data: DataConfig) -> list[str]:
        manifest = self.manifest()
        pins = {"train": data.train_sha256, "eval": data.eval_sha256}
        return [
            f"data.{split}: the problems have SHA-256 {manifest[split]['sha256']}, but the benchmark pins {pin}."
            for split, pin in pins.items()
            if pin and pin != manifest[split]["sha256"]
        ]
