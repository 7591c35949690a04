"""Everything a run tells the world: MLLOG events, records, metrics and progress lines."""

import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from reasoning_grpo.config import Config
from reasoning_grpo.data.prepared import problems_sha256
from reasoning_grpo.records import Group, Problem, Verdict, mean_reward
from reasoning_grpo.runs.events import EventLog
from reasoning_grpo.runs.folder import RunFolder, append_rows, evaluation_rows, rollout_rows


class Journal:
    """Every rank but the first has this one, which writes nothing."""

    def record_system(self, engine: str, layout: Any, device: str, precision: str) -> None: ...
    def start_run(self) -> None: ...
    def record_data(self, train: Sequence[Problem], evaluation: Sequence[Problem]) -> None: ...
    def start_step(self, step: int) -> None: ...
    def record_rollouts(self, step: int, groups: Sequence[Group]) -> None: ...
    def start_evaluation(self, step: int) -> None: ...
    def record_evaluation(self, step: int, answers: Sequence[Group]) -> None: ...
    def record_step(self, step: int, training: dict[str, float], seconds: dict[str, float]) -> None: ...
    def stop_run(self, reached: bool) -> None: ...

    def trace_path(self, step: int) -> Path | None:
        return None


class WritingJournal(Journal):
    def __init__(self, config: Config, folder: RunFolder) -> None:
        self._config = config
        self._folder = folder
        self._events = EventLog(folder.log)
        self._started = 0.0
        self._step = 0
        self._in_block = False
        self._metrics: dict[str, float] = {}
        self._accuracy = "  -  "
        self._most_micro_batches = 1

    def record_system(self, engine: str, layout: Any, device: str, precision: str) -> None:
        system = self._config.system
        self._events.describe_system(engine, device, precision, system.micro_batch(device == "cpu"))
        self._events.point("generation_tensor_parallelism", layout.ranks)
        self._events.point("generation_expert_parallelism", layout.ranks if layout.expert_parallel else 1)
        roles = f", of which {system.rollout_ranks} only generate" if system.rollout_ranks else ""
        why = " (chosen by system.engine=auto)" if system.engine == "auto" else ""
        print(f"Engine: {engine}{why}, on {system.ranks} × {device} in {precision}{roles}", flush=True)

    def start_run(self) -> None:
        self._events.stop("init")
        self._events.start("run")
        self._started = time.monotonic()

    def record_data(self, train: Sequence[Problem], evaluation: Sequence[Problem]) -> None:
        for split, problems in (("train", train), ("eval", evaluation)):
            self._events.point(f"{split}_samples", len(problems))
            self._events.point(f"{split}_data_sha256", problems_sha256(problems))

    def start_step(self, step: int) -> None:
        if not self._in_block:
            self._events.start("block", **self._position(step - 1))
        self._in_block, self._metrics = True, {}

    def record_rollouts(self, step: int, groups: Sequence[Group]) -> None:
        append_rows(self._folder.rollouts(step), rollout_rows(groups))
        candidates = [candidate for group in groups for candidate in group.candidates]
        kept = sum(bool(group.chosen) for group in groups)
        self._metrics |= _verdict_counts(groups) | {
            "reward": mean_reward(groups),
            "candidates": len(candidates),
            "completion_length": fmean(len(candidate.completion.token_ids) for candidate in candidates),
            "groups_kept": kept,
            "groups_dropped": len(groups) - kept,
            "groups_rescued": sum(group.rescued for group in groups),
        }

    def start_evaluation(self, step: int) -> None:
        self._events.stop("block", **self._position(step))
        self._events.start("eval", **self._position(step))
        self._in_block = False

    def record_evaluation(self, step: int, answers: Sequence[Group]) -> None:
        append_rows(self._folder.evaluation(step), evaluation_rows(answers))
        accuracy, counts = mean_reward(answers), _verdict_counts(answers)
        self._events.point("eval_accuracy", accuracy, **self._position(step), **counts)
        self._events.stop("eval", **self._position(step))
        self._metrics |= {"eval_accuracy": accuracy} | {f"eval_{name}": count for name, count in counts.items()}
        self._accuracy = f"{accuracy:.3f}"

    def record_step(self, step: int, training: dict[str, float], seconds: dict[str, float]) -> None:
        metrics = training | self._metrics | {f"{phase}_seconds": value for phase, value in seconds.items()}
        elapsed = time.monotonic() - self._started
        append_rows(self._folder.metrics, [self._position(step) | metrics | {"elapsed_seconds": elapsed}])
        self._events.point("tracked_stats", metrics, **self._position(step))
        self._step = step
        self._most_micro_batches = max(self._most_micro_batches, int(metrics["micro_batches"]))
        config = self._config
        print(
            f"step {step:3}/{config.max_steps}  reward {metrics['reward']:.2f}  "
            f"kept {metrics['groups_kept']}/{config.prompts_per_step}  gap {metrics['logprob_gap']:.0e}  "
            f"accuracy {self._accuracy} (target {config.eval.target:g})  "
            f"time {int(elapsed // 60)}:{int(elapsed % 60):02}",
            flush=True,
        )

    def stop_run(self, reached: bool) -> None:
        # Micro-batches are filled by tokens, so their number differs from step to step.
        self._events.point("gradient_accumulation_steps", self._most_micro_batches, meaning="most in any step")
        self._events.stop("run", status="success" if reached else "aborted", **self._position(self._step))

    def trace_path(self, step: int) -> Path | None:
        return self._folder.trace(step) if step in self._config.system.profile_steps else None

    def _position(self, step: int) -> dict[str, int]:
        return {"step": step, "samples_count": step * self._config.samples_per_step}


def _verdict_counts(groups: Sequence[Group]) -> dict[str, int]:
    verdicts = Counter(candidate.verdict for group in groups for candidate in group.candidates)
    return {
        "cut_off": verdicts[Verdict.CUT_OFF],
        "verifier_timeouts": verdicts[Verdict.TIMEOUT],
        "verifier_faults": verdicts[Verdict.FAULT],
    }
