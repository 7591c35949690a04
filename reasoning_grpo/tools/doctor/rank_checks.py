"""Run the checks on the ranks, with a miniature model. A check that crashes or hangs ends the ranks."""

import faulthandler
import json
import time
from dataclasses import asdict, replace
from functools import cached_property

import torch

from reasoning_grpo.distributed.devices import synchronize
from reasoning_grpo.files import write_whole
from reasoning_grpo.launch.stages import RankContext, start_learner, start_rollouts, warm_up
from reasoning_grpo.loop import train_step
from reasoning_grpo.rollout.manager import RolloutManager
from reasoning_grpo.tools.bench.fixed_work import FixedEnvironment, synthetic_order
from reasoning_grpo.tools.doctor.checks import CHECKS, found
from reasoning_grpo.tools.doctor.engine_checks import EngineChecks
from reasoning_grpo.tools.doctor.miniature import STOP_IDS
from reasoning_grpo.tools.doctor.trainer_checks import TrainerChecks
from reasoning_grpo.tools.findings import Finding, worst
from reasoning_grpo.training.guard import Guard

PROGRESS = "progress.json"
SLOWEST_GPU_LINK = 5e9  # bytes per second; NCCL over sockets stays below it


def run_checks(rank: RankContext, earlier: list[Finding], seconds: float) -> None:
    """Run the checks that follow `earlier`. Rank 0 saves each finding at once, in case the next check crashes."""
    job, checks = rank.job, RankChecks(rank)
    findings: list[Finding] = []
    with (rank.folder.path / f"stuck_rank_{job.everyone.rank}.txt").open("w") as stack:
        try:
            for name in list(CHECKS)[len(earlier) :]:
                # This timer ends the process even while native code holds the interpreter.
                faulthandler.dump_traceback_later(seconds, exit=True, file=stack)
                findings.append(checks.run(name, earlier + findings))
                if job.is_main:
                    write_whole(rank.folder.path / PROGRESS, json.dumps(list(map(asdict, findings))))
                job.barrier()  # so that the next check's crash cannot be taken for this one's
            checks.close()
        finally:
            faulthandler.cancel_dump_traceback_later()


class RankChecks:
    def __init__(self, rank: RankContext) -> None:
        self._rank, self._job = rank, rank.job

    def run(self, name: str, earlier: list[Finding]) -> Finding:
        """Run one check on the ranks that it concerns, and return the worst of their findings on all ranks."""
        check, method = CHECKS[name], name.replace(" ", "_")
        for finding in earlier:
            if finding.rule in check.needs and finding.status in ("failed", "skipped"):
                fix = f"Fix the check `{finding.rule}` first." if finding.is_failure else finding.fix
                return Finding(name, "It depends on a check that failed.", status="skipped", fix=fix)
        owner: object = self
        if check.subject == "engine":
            owner = self._engine_checks
        elif check.subject == "trainer":
            owner = TrainerChecks(self._rank) if self._job.trains else None
        by_rank = self._job.everyone.all_gather(getattr(owner, method)() if owner else None)
        finding = worst(filter(None, by_rank))
        return replace(finding, rule=name, fix=check.fix if finding.is_failure else finding.fix)

    def interconnect(self) -> Finding:
        job, system = self._job, self._rank.config.system
        on_cpu, repeats = job.device.type == "cpu", 4
        place, group = job.everyone.for_tensors(job.device)
        ones = torch.ones(2**22 if on_cpu else 2**26, device=place)
        group.allreduce(ones).wait()  # opens the connections
        synchronize(job.device)
        if job.everyone.all_reduce_max([not ones.eq(system.ranks).all()]) != [0]:
            return found("failed", f"An all-reduce of ones over {system.ranks} ranks gave a wrong sum.")
        if system.ranks == 1:
            return found("passed", "There is one rank, so no link to measure.")
        start = time.perf_counter()
        for _ in range(repeats):
            group.allreduce(ones).wait()
        synchronize(job.device)
        (seconds,) = job.everyone.all_reduce_max([(time.perf_counter() - start) / repeats])
        rate = 2 * (system.ranks - 1) / system.ranks * ones.nbytes / seconds
        message = f"An all-reduce over {system.ranks} ranks has a bus bandwidth of {rate / 1e9:.3g} GB/s."
        if rate < SLOWEST_GPU_LINK and not on_cpu:
            fix = "That is the speed of sockets. Check NVLink and InfiniBand with NCCL_DEBUG=INFO."
            return found("warning", message, fix)
        return found("passed", message)

    def checkpoint(self) -> Finding | None:
        return TrainerChecks(self._rank).checkpoint()

    def weight_sync(self) -> Finding:
        """Run real steps. A fault raises, from the sync's checksums or from the guard."""
        rank, rollouts, config = self._rank, self._rollouts, self._rank.config
        rollouts.sleep()
        learner = start_learner(rank, Guard.of(config.rollout, self._job.precision)) if self._job.trains else None
        warm_up(rank, rollouts, learner)
        problems = synthetic_order(config)
        steps = [train_step(config, step, problems, rollouts, learner) for step in range(1, config.max_steps + 1)]
        mismatch = max(metrics.get("logprob_gap", 0) for metrics in steps)
        return found("passed", f"The log-prob mismatch stayed within {mismatch:.1e} over {len(steps)} updates.")

    def close(self) -> None:
        if "_rollouts" in vars(self):
            self._rollouts.close()

    @cached_property
    def _rollouts(self) -> RolloutManager:
        environment = FixedEnvironment(self._rank.config, self._rank.model_folder, STOP_IDS)
        return start_rollouts(self._rank, environment, for_training=True)

    @cached_property
    def _engine_checks(self) -> EngineChecks | None:
        worker = self._rollouts.worker
        return EngineChecks(self._rank, worker.engine, STOP_IDS) if worker else None
