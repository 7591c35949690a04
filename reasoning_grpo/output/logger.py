"""The logger: MLLOG events, metrics and the records of every completion. Only rank 0's writes."""

import sys
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from reasoning_grpo.config import Config
from reasoning_grpo.config.engine_options import other_random_numbers
from reasoning_grpo.data.prepared import problems_sha256
from reasoning_grpo.output.folder import RunFolder
from reasoning_grpo.output.learning_watch import LearningWatch
from reasoning_grpo.output.metrics import Metrics, speed_metrics, ungraded_counts
from reasoning_grpo.output.mllog import EventLog
from reasoning_grpo.output.rows import EvalRow, GroupRow, MetricsRow, append_rows
from reasoning_grpo.output.token_records import write_tokens
from reasoning_grpo.output.trackers import Trackers
from reasoning_grpo.records import Group, Problem, Sample, accuracy, mean_reward, samples_of


@dataclass(frozen=True)
class Platform:
    """What the ranks turned out to run on."""

    engine: str
    device: str
    precision: str
    engine_precisions: dict[str, str]  # by part, where the engine's is lower
    parallelism: dict[str, int]  # by the log's key
    matmul_tflops: float
    follows_sampling_rule: bool  # as measured on every engine
    threads: int  # that torch computes with on rank 0


class Logger:
    """What the loop reports. This one, for the other ranks, writes nothing."""

    def record_start(self, step: int) -> None: ...
    def record_platform(self, platform: Platform) -> None: ...
    def record_initial_evaluation(self, samples: Sequence[Sample]) -> None: ...
    def start_run(self) -> None: ...
    def record_data(self, train: Sequence[Problem], evaluation: Sequence[Problem]) -> None: ...
    def start_step(self, step: int) -> None: ...
    def record_rollouts(self, step: int, groups: Sequence[Group]) -> None: ...
    def record_update(self, step: int) -> None: ...
    def start_evaluation(self, step: int) -> None: ...
    def record_evaluation(self, step: int, samples: Sequence[Sample]) -> None: ...
    def record_step(self, step: int, measured: Metrics) -> None: ...
    def stop_run(self, reached: bool) -> None: ...


NO_LOGGER = Logger()


class MetricsLogger(Logger):
    """Writes a line per step to metrics.jsonl, the console and the trackers. `bench` needs no more than that."""

    def __init__(self, config: Config, folder: RunFolder) -> None:
        self._config, self._folder = config, folder
        self._trackers = Trackers(config, folder)
        self._started = self._matmul_tflops = 0.0
        self.steps: list[Metrics] = []

    def record_platform(self, platform: Platform) -> None:
        system, self._matmul_tflops = self._config.system, platform.matmul_tflops
        why = " (chosen by system.engine=auto)" if system.engine == "auto" else ""
        devices = f"{system.ranks} × {platform.device} in {platform.precision}"
        if system.rollout_ranks:
            devices += f", of which {system.rollout_ranks} only generate"
        if system.engine_devices:
            devices += f", and {system.engine_devices} more devices for the engine"
        print(f"Engine: {platform.engine}{why}, on {devices}", flush=True)
        if system.has_custom_trainer:
            print(f"Trainer: {system.trainer}", flush=True)
        if system.engine_options and platform.engine == "transformers" and not system.has_custom_engine:
            print("Warning: the Transformers engine ignores system.engine_options.", file=sys.stderr)
        if system.trainer_options and not system.has_custom_trainer:
            print("Warning: the FSDP trainer ignores system.trainer_options.", file=sys.stderr)

    def start_run(self) -> None:
        self._started = time.monotonic()

    def record_step(self, step: int, measured: Metrics) -> None:
        metrics = measured | {"matmul_tflops": self._matmul_tflops}
        self.steps.append(metrics | speed_metrics(metrics, self._config.system))
        elapsed = time.monotonic() - self._started
        row = self._position(step) | self.steps[-1] | {"elapsed_seconds": elapsed}
        append_rows(self._folder.metrics, [MetricsRow.model_validate(row)])
        self._trackers.log(step, row)
        clock = f"{int(elapsed // 60)}:{int(elapsed % 60):02}"
        print(f"step {step:3}/{self._config.max_steps}  {self._summary(metrics)}  time {clock}", flush=True)

    def stop_run(self, reached: bool) -> None:
        self._trackers.finish()

    def _summary(self, metrics: Metrics) -> str:
        return f"{metrics['generated_tokens']:,} tokens  mismatch {metrics['logprob_gap']:.0e}"

    def _position(self, step: int) -> dict[str, int]:
        return {"step": step, "samples_count": step * self._config.samples_per_step}


class RunLogger(MetricsLogger):
    """Adds the MLLOG events and the records, from which a run is scored, audited and replayed."""

    def __init__(self, config: Config, folder: RunFolder) -> None:
        super().__init__(config, folder)
        self._events = EventLog(folder.log)
        self._writer, self._writing = ThreadPoolExecutor(1), Future[None]()
        self._watch = LearningWatch(config, folder)
        self._evaluation: Metrics = {}  # of this step
        self._accuracy = "  -  "  # as the console shows it
        self._step = self._updated_ms = 0
        self._in_block = False

    def record_start(self, step: int) -> None:
        if self._folder.earlier_logs():
            self._events.point("resumed_from_step", step)
            self._folder.drop_records_after(step)
            again = "The run has no checkpoint, so it starts again with its seed."
            print(f"Resuming after step {step}." if step else again, flush=True)
        first = min(self._config.next_evaluation(after=step), self._config.max_steps)
        print(f"The next evaluation follows step {first}. Until then, the reward shows the progress.", flush=True)

    def record_platform(self, platform: Platform) -> None:
        super().record_platform(platform)
        events = self._events
        events.point("generation_backend", platform.engine)
        events.point("follows_sampling_rule", platform.follows_sampling_rule)
        if not platform.follows_sampling_rule:
            causes = " and ".join(other_random_numbers(self._config.system.engine_options))
            fix = f" To change that, leave out {causes}." if causes else ""
            print(f"Note: this engine does not follow the sampling rule, so replay tests it by statistics.{fix}")
        events.point("device", platform.device)
        events.point("cpu_threads", platform.threads)
        for part in ("linear", "attn", "comm"):
            lowest = platform.engine_precisions.get(part, platform.precision)
            events.point(f"lowest_numerical_precision_in_{part}", lowest)
        for key, ranks in platform.parallelism.items():
            events.point(key, ranks)
        events.point("micro_batch_size", self._config.system.micro_batch(platform.device == "cpu"), unit="tokens")

    def record_initial_evaluation(self, samples: Sequence[Sample]) -> None:
        self._folder.evaluation(0).unlink(missing_ok=True)  # that of an attempt without a checkpoint
        self._write_evaluation("initial_accuracy", 0, samples)
        print(f"The initial model's accuracy is {self._accuracy}, measured off the clock.", flush=True)

    def start_run(self) -> None:
        self._events.stop("init")
        self._events.start("run")
        super().start_run()

    def record_data(self, train: Sequence[Problem], evaluation: Sequence[Problem]) -> None:
        for split, problems in (("train", train), ("eval", evaluation)):
            self._events.point(f"{split}_samples", len(problems))
            self._events.point(f"{split}_data_sha256", problems_sha256(problems))

    def start_step(self, step: int) -> None:
        self._evaluation = {}
        if not self._in_block:
            self._events.start("block", **self._position(step - 1))
        self._in_block = True

    def record_rollouts(self, step: int, groups: Sequence[Group]) -> None:
        self._watch.see(step, groups)
        self._writing = self._writer.submit(self._write_rollouts, step, groups)
        if not self._config.rollout.max_lag:  # under lag they are written while the devices work
            self.wait_for_records()

    def wait_for_records(self) -> None:
        self._writing.result()

    def record_update(self, step: int) -> None:
        self._updated_ms = time.time_ns() // 10**6
        self._events.point_at(self._updated_ms, "weights_update", **self._position(step))

    def start_evaluation(self, step: int) -> None:
        self._events.stop("block", **self._position(step))
        self._events.start("eval", **self._position(step))
        self._in_block = False

    def record_evaluation(self, step: int, samples: Sequence[Sample]) -> None:
        self._write_evaluation("eval_accuracy", step, samples)
        self._events.stop("eval", **self._position(step))

    def _write_evaluation(self, key: str, step: int, samples: Sequence[Sample]) -> None:
        has_custom_reward = self._config.reports_reward
        append_rows(self._folder.evaluation(step), (EvalRow.of(sample, has_custom_reward) for sample in samples))
        write_tokens(self._folder.evaluation_tokens(step), samples, with_logprobs=bool(self._config.eval.samples))
        score, counts = accuracy(samples), ungraded_counts(sample.verdict for sample in samples)
        self._events.point(key, score, **self._position(step), **counts)
        self._evaluation = {"eval_accuracy": score} | {f"eval_{name}": count for name, count in counts.items()}
        if has_custom_reward:
            self._evaluation["eval_reward"] = mean_reward(samples)
        self._accuracy = f"{score:.3f}"

    def record_step(self, step: int, measured: Metrics) -> None:
        self.wait_for_records()
        self._watch.see_update(step, measured)
        super().record_step(step, measured | self._evaluation)
        self._events.point("tracked_stats", self.steps[-1], **self._position(step))
        self._step = step

    def stop_run(self, reached: bool) -> None:
        # Micro-batches are filled by tokens, so their number differs from step to step.
        most = max(int(metrics["micro_batches"]) for metrics in self.steps)
        self._events.point("gradient_accumulation_steps", most, meaning="most in any step")
        status, time_ms = ("success", self._updated_ms) if reached else ("aborted", None)
        if self._config.eval.target is None:
            status, time_ms = "completed", self._updated_ms
        self._events.stop("run", time_ms, status=status, **self._position(self._step))
        super().stop_run(reached)

    def _summary(self, metrics: Metrics) -> str:
        config = self._config
        target = f" (target {config.eval.target:g})" if config.eval.target else ""
        return (
            f"reward {metrics['reward']:.2f}  kept {metrics['groups_kept']}/{config.prompts_per_step}  "
            f"mismatch {metrics['logprob_gap']:.0e}  accuracy {self._accuracy}{target}"
        )

    def _write_rollouts(self, step: int, groups: Sequence[Group]) -> None:
        append_rows(self._folder.rollouts(step), map(GroupRow.of, groups))
        has_segments = self._config.rollout.segments > 1
        write_tokens(self._folder.rollout_tokens(step), samples_of(groups), True, with_versions=has_segments)
