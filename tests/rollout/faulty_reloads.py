"""As a program, the real loop on real vLLM in bfloat16, with faults behind all that the sync's checksums see."""

import sys
from pathlib import Path

import pytest

from reasoning_grpo.config import load_config
from reasoning_grpo.distributed.job import join_job
from reasoning_grpo.errors import RunFailed
from reasoning_grpo.launch.stages import rank_context, start_learner, start_rollouts
from reasoning_grpo.loop import train_step
from reasoning_grpo.tools.bench.fixed_work import FixedEnvironment, synthetic_order
from reasoning_grpo.training.guard import Guard

# At this rate an update leaves most values as they are in bfloat16, and no log-prob would show a fault.
KEYS = ["division=open", "system.engine=vllm", "system.precision=bfloat16", "optimizer.learning_rate=1e-6"]
KEYS += ["rollout.segments=3", "rollout.max_lag=2", "rollout.max_new_tokens=6", "bench.prompt_tokens=4"]
KEYS += ["prompts_per_step=2", "system.engine_cpu_cache_gib=0.1"]
LOST = "model.layers.1.self_attn.o_proj.weight"
# What vLLM is given from its third sync on, by what that sync sent and what the one before did.
FAULTS = {
    "none": lambda sent, before: sent,
    "it keeps its old weights": lambda sent, before: {},
    "it is an update late": lambda sent, before: before,
    "a tensor is not loaded": lambda sent, before: {name: one for name, one in sent.items() if name != LOST},
}


def reloading_with(fault, reload):
    syncs = []

    def faulty(method, kwargs):
        syncs.append({name: tensor.clone() for name, tensor in kwargs["weights_iterator"]})
        weights = fault(syncs[-1], syncs[-2]) if len(syncs) > 2 else syncs[-1]
        return reload(method, kwargs={"weights_iterator": iter(weights.items())})

    return faulty


def make_steps(rank, rollouts, learner):
    rollouts.sync_weights(learner.weights(), version=0)
    for step in range(1, 9):
        train_step(rank.config, step, synthetic_order(rank.config), rollouts, learner)


if __name__ == "__main__":
    model, config = Path(sys.argv[1]), load_config("tiny", KEYS)
    with join_job(config.system) as job:
        rank = rank_context(config, None, model, job)
        rollouts = start_rollouts(rank, FixedEnvironment(config, model), for_training=True)
        llm = rollouts.worker.engine.llm
        for name, fault in FAULTS.items():
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(llm, "collective_rpc", reloading_with(fault, llm.collective_rpc))
                learner, rollouts.samples = start_learner(rank, Guard.of(config.rollout, "bfloat16")), {}
                if name == "none":
                    make_steps(rank, rollouts, learner)
                    assert learner.version == 8
                    continue
                with pytest.raises(RunFailed, match="vLLM holds other values") as failure:
                    make_steps(rank, rollouts, learner)
                assert learner.version == 2, name  # no update follows the sync that failed
                assert (f"1 tensors, such as {LOST}" in str(failure.value)) == ("tensor" in name), failure.value
        rollouts.close()
