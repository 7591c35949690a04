"""What `doctor` has the ranks do with a miniature model. A check that fails raises, which ends the ranks."""

import faulthandler
import json
import math
import os
import time
from collections.abc import Sequence
from dataclasses import asdict
from functools import cached_property
from pathlib import Path

import torch

from reasoning_grpo.config import Config, changed
from reasoning_grpo.data.prepared import PreparedData
from reasoning_grpo.distributed.devices import synchronize
from reasoning_grpo.distributed.job import Job, join_job
from reasoning_grpo.distributed.shards import whole
from reasoning_grpo.doctor.plain_model import PlainModel
from reasoning_grpo.doctor.rows import Row
from reasoning_grpo.errors import RunFailed
from reasoning_grpo.launch.stages import start_workers, train
from reasoning_grpo.records import Progress
from reasoning_grpo.rollout.workers import Workers
from reasoning_grpo.runs.folder import RunFolder
from reasoning_grpo.runs.journal import Journal
from reasoning_grpo.training.guard import gap_limit
from reasoning_grpo.training.saving import Checkpoints
from reasoning_grpo.training.trainer import NoTrainer, Trainer
from reasoning_grpo.tuning.fixed_work import FixedEnvironment
from reasoning_grpo.tuning.gradient import made_up_groups
from reasoning_grpo.whole_files import write_whole

# In the order in which they run, each with what to try if it fails.
FIXES = {
    "interconnect": "Check the network, and NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME. NCCL_DEBUG=INFO says more.",
    "engine": "Check the engine's installation and system.engine_options, or try system.engine=transformers.",
    "gradients": "Try system.compile=false or system.precision=fp32, and the torch of requirements.txt.",
    "sleep and wake": "Check the engine's sleep and load_weights, or give it ranks of its own: system.rollout_ranks.",
    "weight sync": "Check the engine's load_weights, and any lower precision in system.engine_options.",
    "checkpoint": "Check that output_dir can be written, has room, and is shared by all nodes.",
}
ORDERS, PROGRESS = "orders.json", "progress.json"
# Of the gradient's norm. In bfloat16 a token near a tie goes to another expert, which moves a small model's a lot.
GRADIENT_LIMITS = {torch.float32: 1e-3, torch.bfloat16: 0.15}
SLOWEST_GPU_LINK = 5e9  # bytes a second; NCCL over sockets stays below it


def run_checks(config: Config, folder: RunFolder, model_folder: Path, data: PreparedData) -> None:
    """A rank's task. The first rank notes each row as it passes."""
    orders, rows = json.loads((folder.path / ORDERS).read_bytes()), []
    with (folder.path / f"stuck_rank_{os.environ.get('RANK', 0)}.txt").open("w") as stack:
        # This timer ends the process even while native code holds the interpreter.
        faulthandler.dump_traceback_later(orders["seconds"], exit=True, file=stack)
        try:
            with join_job(config.system) as job:
                checks = RankChecks(config, folder, model_folder, data, job)
                for name in orders["checks"]:
                    faulthandler.dump_traceback_later(orders["seconds"], exit=True, file=stack)
                    detail, warning = getattr(checks, name.replace(" ", "_"))()
                    job.barrier()
                    if job.leads:
                        rows.append(asdict(Row(name, "warning" if warning else "ok", detail, warning)))
                        write_whole(folder.path / PROGRESS, json.dumps(rows))
                    job.barrier()  # so that the next check's crash cannot be taken for this one's
                checks.close()
        finally:
            faulthandler.cancel_dump_traceback_later()


class RankChecks:
    """Each check returns what it saw, and advice if that is poor."""

    def __init__(self, config: Config, folder: RunFolder, model_folder: Path, data: PreparedData, job: Job) -> None:
        self._config, self._folder, self._model_folder, self._data, self._job = config, folder, model_folder, data, job

    def interconnect(self) -> tuple[str, str]:
        job, system = self._job, self._config.system
        on_cpu, repeats = job.device.type == "cpu", 4
        place, group = job.everyone.for_tensors(job.device)
        ones = torch.ones(2**22 if on_cpu else 2**26, device=place)
        group.allreduce(ones).wait()  # opens the connections
        synchronize(job.device)
        if not ones.eq(system.ranks).all():
            raise RunFailed(f"An all-reduce of ones over {system.ranks} ranks gave a wrong sum.")
        if system.ranks == 1:
            return "There is one rank, so no link to measure.", ""
        start = time.perf_counter()
        for _ in range(repeats):
            group.allreduce(ones).wait()
        synchronize(job.device)
        (seconds,) = job.everyone.most([(time.perf_counter() - start) / repeats])
        rate = 2 * (system.ranks - 1) / system.ranks * ones.nbytes / seconds
        slow = "That is the speed of sockets. Check NVLink and InfiniBand with NCCL_DEBUG=INFO."
        detail = f"An all-reduce over {system.ranks} ranks has a bus bandwidth of {rate / 1e9:.3g} GB/s."
        return detail, slow if rate < SLOWEST_GPU_LINK and not on_cpu else ""

    def engine(self) -> tuple[str, str]:
        name = self._workers.engine_name
        detail = f"{name}: its log-probs are within {self._engine_gap():.1e} of a plain model's."
        fell_back = self._config.system.engine == "auto" and name != "vllm" and self._job.device.type != "cpu"
        return detail, "vLLM is not installed for this device, so generation will be slow." if fell_back else ""

    def gradients(self) -> tuple[str, str]:
        job, groups, error = self._job, made_up_groups(self._config, self._model_folder), 0.0
        if isinstance(trainer := self._trainer(), Trainer):
            trainer.accumulate_gradient(trainer.make_batch(groups))
            ours = {name: whole(one).cpu() for name, one in trainer.policy.gradient().items()}
            plain = PlainModel(self._model_folder, self._config).gradient(groups)
            error = _norm([ours[name] - plain[name] for name in plain]) / _norm(list(plain.values()))
        if not error <= GRADIENT_LIMITS[job.dtype]:
            raise RunFailed(f"The gradient differs from a plain implementation's by {error:.1e} of its norm.")
        return f"They are within {error:.1e} of a plain implementation's, in {job.precision}.", ""

    def sleep_and_wake(self) -> tuple[str, str]:
        if self._config.system.rollout_ranks:
            return "Engines on ranks of their own never sleep.", ""
        for _ in range(2):
            self._workers.sleep()
            self._workers.publish(self._trainer().weights(), version=0)
            gap = self._engine_gap()
        return f"After two sleeps the engine is within {gap:.1e} of a plain model.", ""

    def weight_sync(self) -> tuple[str, str]:
        """The real loop, whose checksums and guard raise."""
        journal = _Gaps()
        train(self._config, self._folder, self._model_folder, self._data, self._job, self._workers, journal)
        return f"The gap stayed within {max(journal.gaps):.1e} over {len(journal.gaps)} updates.", ""

    def checkpoint(self) -> tuple[str, str]:
        job = self._job
        config = changed(self._config, {"system.checkpoint_last": True, "rollout.max_logprob_gap": 1e9})
        config = changed(config, {"rollout.max_lag": 0, "rollout.segments": 1})  # no engine is there to probe
        folder, saved, fresh = RunFolder(self._folder.path / "saved"), self._trainer(config), self._trainer(config)
        saved.update(1, made_up_groups(config, self._model_folder))
        Checkpoints(config, folder, job, saved).save_last(Progress(1))
        step, state = Checkpoints(config, folder, job, fresh).restore().step, fresh.state()
        same = [torch.equal(whole(tensor), whole(state[name])) for name, tensor in saved.state().items()]
        if step != 1 or not all(same):
            raise RunFailed("The weights and Adam's state did not come back as they were saved.")
        return "The weights and Adam's state came back bit for bit.", ""

    def close(self) -> None:
        if "_workers" in vars(self):
            self._workers.close()

    @cached_property
    def _workers(self) -> Workers:
        environment = FixedEnvironment(self._config, self._model_folder)
        return start_workers(self._config, self._model_folder, self._job, environment, for_training=True)

    def _trainer(self, config: Config | None = None) -> Trainer | NoTrainer:
        return Trainer(config or self._config, self._model_folder, self._job) if self._job.trains else NoTrainer()

    def _engine_gap(self) -> float:
        """That of the engine which is furthest off. They must hold the starting weights."""
        problems = self._data.load("train")[: self._config.prompts_per_step] if self._job.leads else []
        groups = self._workers.evaluate(problems, samples=self._config.selection.candidates)
        answers = [(group.prompt_ids, one.completion) for group in groups for one in group.candidates]
        gap = 0.0
        if answers:
            plain = PlainModel(self._model_folder, self._config)
            gap = torch.tensor([plain.gap(own) for own in self._workers.layout.deal(answers)]).max().item()
        if not gap <= (limit := gap_limit(self._job.dtype, self._config.rollout.temperature)):
            raise RunFailed(f"The engine's log-probs differ from a plain model's by {gap:.3g} nats, past {limit:g}.")
        return self._job.everyone.most([gap])[0]


class _Gaps(Journal):
    def __init__(self) -> None:
        self.gaps: list[float] = []

    def record_step(self, step: int, training: dict[str, float], lap: dict[str, float]) -> None:
        self.gaps.append(training.get("logprob_gap", 0.0))


def _norm(tensors: Sequence[torch.Tensor]) -> float:
    return math.hypot(*(tensor.norm().item() for tensor in tensors))
