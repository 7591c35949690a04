"""The journal of a timed run, which adds MLLOG events and the records of every answer to the metrics."""

import sys
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from reasoning_grpo import records
from reasoning_grpo.config import Config
from reasoning_grpo.data.prepared import problems_sha256
from reasoning_grpo.records import Group, Problem, mean_reward
from reasoning_grpo.runs.events import EventLog
from reasoning_grpo.runs.folder import RunFolder, append_rows, evaluation_rows, rollout_rows
from reasoning_grpo.runs.journal import MetricsJournal, Platform, verdict_counts
from reasoning_grpo.runs.token_records import write_tokens

IDLE_STEPS = 5


class RunJournal(MetricsJournal):
    def __init__(self, config: Config, folder: RunFolder) -> None:
        super().__init__(config, folder)
        self._events = EventLog(folder.log)
        self._writer, self._writing = ThreadPoolExecutor(1), Future[None]()
        self._step = self._idle_steps = 0
        self._in_block = False
        self._accuracy = "  -  "
        self._most_micro_batches = 1

    def record_start(self, step: int) -> None:
        if self.folder.earlier_logs():
            self._events.point("resumed_from_step", step)
            self.folder.drop_records_after(step)
            again = "The run has no checkpoint, so it starts again with its seed."
            print(f"Resuming after step {step}." if step else again, flush=True)

    def record_platform(self, platform: Platform) -> None:
        super().record_platform(platform)
        events = self._events
        events.point("generation_backend", platform.engine)
        events.point("device", platform.device)
        for part in ("linear", "attn", "comm"):
            lowest = platform.engine_precisions.get(part, platform.precision)
            events.point(f"lowest_numerical_precision_in_{part}", lowest)
        for key, ranks in platform.parallelism.items():
            events.point(key, ranks)
        events.point("micro_batch_size", self.config.system.micro_batch(platform.device == "cpu"), unit="tokens")

    def start_run(self) -> None:
        self._events.stop("init")
        self._events.start("run")
        super().start_run()

    def record_data(self, train: Sequence[Problem], evaluation: Sequence[Problem]) -> None:
        for split, problems in (("train", train), ("eval", evaluation)):
            self._events.point(f"{split}_samples", len(problems))
            self._events.point(f"{split}_data_sha256", problems_sha256(problems))

    def start_step(self, step: int) -> None:
        super().start_step(step)
        if not self._in_block:
            self._events.start("block", **self.position(step - 1))
        self._in_block = True

    def record_rollouts(self, step: int, groups: Sequence[Group]) -> None:
        super().record_rollouts(step, groups)
        self._idle_steps = 0 if any(any(group.advantages) for group in groups) else self._idle_steps + 1
        if self._idle_steps and self._idle_steps % IDLE_STEPS == 0:
            print(
                f"Warning: for {self._idle_steps} steps no group has been kept whose rewards differ, so nothing is "
                f"learned. In this step the mean reward is {self.metrics['reward']:.3g}, and "
                f"{self.metrics['cut_off']} of {self.metrics['candidates']} answers were cut off. "
                f"Read {self.folder.rollouts(step)}, and check the "
                "prompt, rollout.max_new_tokens, the verifier's keys and selection.bounds.",
                file=sys.stderr,
            )
        self._writing = self._writer.submit(self._write_rollouts, step, groups)
        if not self.config.rollout.max_lag:  # under lag it is written while the devices work
            self.wait_for_records()

    def wait_for_records(self) -> None:
        self._writing.result()

    def _write_rollouts(self, step: int, groups: Sequence[Group]) -> None:
        append_rows(self.folder.rollouts(step), rollout_rows(groups))
        is_segmented = self.config.rollout.segments > 1
        write_tokens(self.folder.rollout_tokens(step), groups, with_logprobs=True, with_versions=is_segmented)

    def start_evaluation(self, step: int) -> None:
        self._events.stop("block", **self.position(step))
        self._events.start("eval", **self.position(step))
        self._in_block = False

    def record_evaluation(self, step: int, answers: Sequence[Group]) -> None:
        append_rows(self.folder.evaluation(step), evaluation_rows(answers))
        write_tokens(self.folder.evaluation_tokens(step), answers, with_logprobs=False)
        accuracy, counts = records.accuracy(answers), verdict_counts(answers)
        self._events.point("eval_accuracy", accuracy, **self.position(step), **counts)
        self._events.stop("eval", **self.position(step))
        self.metrics |= {"eval_accuracy": accuracy} | {f"eval_{name}": count for name, count in counts.items()}
        if self.config.verifier.reward:
            self.metrics["eval_reward"] = mean_reward(answers)
        self._accuracy = f"{accuracy:.3f}"

    def record_step(self, step: int, training: dict[str, float], lap: dict[str, float]) -> None:
        self.wait_for_records()
        super().record_step(step, training, lap)
        self._events.point("tracked_stats", self.metrics, **self.position(step))
        self._step = step
        self._most_micro_batches = max(self._most_micro_batches, int(training["micro_batches"]))

    def stop_run(self, reached: bool) -> None:
        # Micro-batches are filled by tokens, so their number differs from step to step.
        self._events.point("gradient_accumulation_steps", self._most_micro_batches, meaning="most in any step")
        self._events.stop("run", status="success" if reached else "aborted", **self.position(self._step))
        super().stop_run(reached)

    def progress(self) -> str:
        metrics, config = self.metrics, self.config
        return (
            f"reward {metrics['reward']:.2f}  kept {metrics['groups_kept']}/{config.prompts_per_step}  "
            f"gap {metrics['logprob_gap']:.0e}  accuracy {self._accuracy} (target {config.eval.target:g})"
        )
