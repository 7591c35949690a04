"""What `doctor` has the ranks do with a miniature model. A check that crashes or hangs ends the ranks."""

import faulthandler
import json
import time
from dataclasses import asdict
from functools import cached_property

import torch

from reasoning_grpo.distributed.devices import synchronize
from reasoning_grpo.files import write_whole
from reasoning_grpo.loop import train_step
from reasoning_grpo.rollout.workers import Workers
from reasoning_grpo.runtime.launch.context import RankContext
from reasoning_grpo.runtime.launch.stages import start_learner, start_workers, warm_up
from reasoning_grpo.tools.bench.fixed_work import FixedEnvironment, synthetic_order
from reasoning_grpo.tools.doctor.checks import CHECKS, Result, Row, worst
from reasoning_grpo.tools.doctor.engine_checks import EngineChecks
from reasoning_grpo.tools.doctor.miniature import STOP_IDS
from reasoning_grpo.tools.doctor.trainer_checks import TrainerChecks
from reasoning_grpo.training.guard import Guard
from reasoning_grpo.training.learner import Learner, NoLearner

PROGRESS = "progress.json"
SLOWEST_GPU_LINK = 5e9  # bytes a second; NCCL over sockets stays below it


def run_checks(rank: RankContext, earlier: list[Row], seconds: float) -> None:
    """A rank's task: the checks after the earlier ones. The first rank notes each row, in case the next crashes."""
    job, checks, rows = rank.job, RankChecks(rank), list(earlier)
    with (rank.folder.path / f"stuck_rank_{job.everyone.rank}.txt").open("w") as stack:
        try:
            for name in list(CHECKS)[len(earlier) :]:
                # This timer ends the process even while native code holds the interpreter.
                faulthandler.dump_traceback_later(seconds, exit=True, file=stack)
                rows.append(checks.row(name, rows))
                if job.is_main:
                    write_whole(rank.folder.path / PROGRESS, json.dumps(list(map(asdict, rows[len(earlier) :]))))
                job.barrier()  # so that the next check's crash cannot be taken for this one's
            checks.close()
        finally:
            faulthandler.cancel_dump_traceback_later()


class RankChecks:
    def __init__(self, rank: RankContext) -> None:
        self._rank, self._job = rank, rank.job

    def row(self, name: str, earlier: list[Row]) -> Row:
        check, method = CHECKS[name], name.replace(" ", "_")
        for row in earlier:
            if row.name in check.needs and row.status in ("failed", "skipped"):
                fix = row.fix if row.status == "skipped" else f"Mend the row `{row.name}` first."
                return Row(name, "skipped", "It rests on a check that failed.", fix)
        owner: object = self
        if check.of == "engine":
            owner = self._engine_checks
        elif check.of == "trainer":
            owner = TrainerChecks(self._rank) if self._job.trains else None
        results = self._job.everyone.all_gather(getattr(owner, method)() if owner else None)
        result = worst(one for one in results if one)
        return Row(name, result.status, result.detail, check.fix if result.status == "failed" else result.fix)

    def interconnect(self) -> Result:
        job, system = self._job, self._rank.config.system
        on_cpu, repeats = job.device.type == "cpu", 4
        place, group = job.everyone.for_tensors(job.device)
        ones = torch.ones(2**22 if on_cpu else 2**26, device=place)
        group.allreduce(ones).wait()  # opens the connections
        synchronize(job.device)
        if job.everyone.all_reduce_max([not ones.eq(system.ranks).all()]) != [0]:
            return Result("failed", f"An all-reduce of ones over {system.ranks} ranks gave a wrong sum.")
        if system.ranks == 1:
            return Result("ok", "There is one rank, so no link to measure.")
        start = time.perf_counter()
        for _ in range(repeats):
            group.allreduce(ones).wait()
        synchronize(job.device)
        (seconds,) = job.everyone.all_reduce_max([(time.perf_counter() - start) / repeats])
        rate = 2 * (system.ranks - 1) / system.ranks * ones.nbytes / seconds
        detail = f"An all-reduce over {system.ranks} ranks has a bus bandwidth of {rate / 1e9:.3g} GB/s."
        if rate < SLOWEST_GPU_LINK and not on_cpu:
            fix = "That is the speed of sockets. Check NVLink and InfiniBand with NCCL_DEBUG=INFO."
            return Result("warning", detail, fix)
        return Result("ok", detail)

    def checkpoint(self) -> Result | None:
        return TrainerChecks(self._rank).checkpoint()

    def weight_sync(self) -> Result:
        """Real steps, whose checksums and guard raise."""
        rank, workers, config = self._rank, self._workers, self._rank.config
        learner: Learner | NoLearner = NoLearner()
        workers.sleep()
        if self._job.trains:
            learner = start_learner(rank, Guard.of(config.rollout, self._job.precision))
        warm_up(rank, workers, learner)
        steps = [train_step(step, synthetic_order(config), workers, learner) for step in range(1, config.max_steps + 1)]
        gap = max(metrics.get("logprob_gap", 0) for metrics in steps)
        return Result("ok", f"The gap stayed within {gap:.1e} over {len(steps)} updates.")

    def close(self) -> None:
        if "_workers" in vars(self):
            self._workers.close()

    @cached_property
    def _workers(self) -> Workers:
        environment = FixedEnvironment(self._rank.config, self._rank.model_folder)
        environment.stop_ids = STOP_IDS
        return start_workers(self._rank, environment, for_training=True)

    @cached_property
    def _engine_checks(self) -> EngineChecks | None:
        engine = self._workers.engine
        return EngineChecks(self._rank, engine, STOP_IDS) if engine else None
