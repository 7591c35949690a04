"""The files of a submission that are handed in. Checkpoints, consoles, traces and trackers' files are not."""

from pathlib import Path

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
