"""A package's list of its files and their hashes."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from reasoning_grpo.files import file_sha256
from reasoning_grpo.tools.findings import Finding

NAME = "manifest.json"
MAX_BYTES = 2**28


class Manifest(BaseModel):
    format_version: Literal[1]
    files: dict[str, str]  # each one's SHA-256, by its path from the root


def manifest_findings(root: Path, counted: list[Path]) -> Iterator[Finding]:
    """`counted` are the files here that a package would hold. A name in the list is matched, never opened."""
    path = root / NAME
    try:
        listed = Manifest.model_validate_json(path.read_bytes() if path.stat().st_size <= MAX_BYTES else b"").files
    except ValidationError:
        yield Finding("manifest", "It is damaged, over 256 MiB, or from a later release.", file=path)
        return
    here = {file.relative_to(root).as_posix(): file for file in counted}
    for name in sorted(listed.keys() | here.keys()):
        if name not in here:
            yield Finding("manifest", f"{name} is missing.", file=path)
        elif name not in listed:
            yield Finding("manifest", f"{name} was added after the package was made.", file=path)
        elif file_sha256(here[name]) != listed[name]:
            yield Finding("manifest", f"{name} was changed after the package was made.", file=path)


OF_A_RUN = [
    *("result.txt", "attempt_*.txt", "config.yaml", "versions.json", "metrics.jsonl", "memory.json", "energy.json"),
    *("data/train.jsonl", "data/eval.jsonl", "data/manifest.json", "power/node_*"),
    *("rollouts/step_*.jsonl", "evals/step_*.jsonl", "rollout_tokens/step_*", "eval_tokens/step_*"),
]
OF_A_BENCHMARK = [
    *("result_*.txt", "power/result_*/node_*.txt", "interrupted/*/result.txt", "interrupted/*/config.yaml"),
    *(f"run_*/{pattern}" for pattern in OF_A_RUN),
]
PATTERNS = ["systems/*.json", *(f"results/*/*/{pattern}" for pattern in OF_A_BENCHMARK)]


def submitted_files(root: Path) -> list[Path]:
    return sorted({path for pattern in PATTERNS for path in root.glob(pattern) if path.is_file()})
