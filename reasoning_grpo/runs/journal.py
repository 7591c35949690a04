"""What the loop tells the world. Only the first rank's journal writes."""

import sys
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from reasoning_grpo.config import Config
from reasoning_grpo.records import Group, Problem, Verdict, mean_reward
from reasoning_grpo.runs.figures import length_figures, speed_figures
from reasoning_grpo.runs.folder import RunFolder, append_rows
from reasoning_grpo.runs.trackers import Trackers


@dataclass(frozen=True)
class Platform:
    """What the ranks turned out to run on."""

    engine: str
    device: str
    precision: str
    engine_precisions: dict[str, str]  # by part, where the engine's is lower
    parallelism: dict[str, int]  # by the log's key
    matmul_tflops: float


class Journal:
    """Writes nothing."""

    def record_start(self, step: int) -> None: ...
    def record_platform(self, platform: Platform) -> None: ...
    def start_run(self) -> None: ...
    def record_data(self, train: Sequence[Problem], evaluation: Sequence[Problem]) -> None: ...
    def start_step(self, step: int) -> None: ...
    def record_rollouts(self, step: int, groups: Sequence[Group]) -> None: ...
    def start_evaluation(self, step: int) -> None: ...
    def record_evaluation(self, step: int, answers: Sequence[Group]) -> None: ...
    def record_step(self, step: int, training: dict[str, float], lap: dict[str, float]) -> None: ...
    def stop_run(self, reached: bool) -> None: ...

    def trace_path(self, step: int) -> Path | None:
        return None


class MetricsJournal(Journal):
    """Writes metrics.jsonl and feeds the trackers. It makes no log, so nothing it writes is a time to target."""

    def __init__(self, config: Config, folder: RunFolder) -> None:
        self.config = config
        self.folder = folder
        self.metrics: dict[str, float] = {}
        self._trackers = Trackers(config, folder)
        self._started = self._matmul_tflops = 0.0

    def record_platform(self, platform: Platform) -> None:
        system, self._matmul_tflops = self.config.system, platform.matmul_tflops
        roles = f", of which {system.rollout_ranks} only generate" if system.rollout_ranks else ""
        why = " (chosen by system.engine=auto)" if system.engine == "auto" else ""
        devices = f"{system.ranks} × {platform.device} in {platform.precision}"
        print(f"Engine: {platform.engine}{why}, on {devices}{roles}", flush=True)
        if system.engine_options and platform.engine == "transformers" and ":" not in system.engine:
            print("Warning: the Transformers engine ignores system.engine_options.", file=sys.stderr)

    def start_run(self) -> None:
        self._started = time.monotonic()

    def start_step(self, step: int) -> None:
        self.metrics = {}

    def record_rollouts(self, step: int, groups: Sequence[Group]) -> None:
        candidates = [candidate for group in groups for candidate in group.candidates]
        lengths = [len(candidate.completion.token_ids) for candidate in candidates]
        kept = sum(bool(group.chosen) for group in groups)
        self.metrics |= verdict_counts(groups) | {
            "reward": mean_reward(groups),
            "candidates": len(candidates),
            "completion_length": fmean(lengths),
            **length_figures(lengths),
            # Tokens are drawn from the policy, so their mean surprise estimates its entropy.
            "entropy": -sum(sum(candidate.completion.logprobs) for candidate in candidates) / sum(lengths),
            "groups_kept": kept,
            "groups_dropped": len(groups) - kept,
            "groups_rescued": sum(group.rescued for group in groups),
        }

    def record_step(self, step: int, training: dict[str, float], lap: dict[str, float]) -> None:
        self.metrics = training | self.metrics | lap | {"matmul_tflops": self._matmul_tflops}
        self.metrics |= speed_figures(self.metrics, self.config.system)
        elapsed = time.monotonic() - self._started
        row = self.position(step) | self.metrics | {"elapsed_seconds": elapsed}
        append_rows(self.folder.metrics, [row])
        self._trackers.log(step, row)
        clock = f"{int(elapsed // 60)}:{int(elapsed % 60):02}"
        print(f"step {step:3}/{self.config.max_steps}  {self.progress()}  time {clock}", flush=True)

    def stop_run(self, reached: bool) -> None:
        self._trackers.finish()

    def trace_path(self, step: int) -> Path | None:
        return self.folder.trace(step) if step in self.config.system.profile_steps else None

    def progress(self) -> str:
        return f"{self.metrics['generated_tokens']:,} tokens  gap {self.metrics['logprob_gap']:.0e}"

    def position(self, step: int) -> dict[str, int]:
        return {"step": step, "samples_count": step * self.config.samples_per_step}


def verdict_counts(groups: Sequence[Group]) -> dict[str, int]:
    verdicts = Counter(candidate.verdict for group in groups for candidate in group.candidates)
    return {
        "cut_off": verdicts[Verdict.CUT_OFF],
        "verifier_timeouts": verdicts[Verdict.TIMEOUT],
        "verifier_faults": verdicts[Verdict.FAULT],
    }
