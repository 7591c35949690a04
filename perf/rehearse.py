"""Run one step of one trainer of a whole job, on tensors that have shapes but no memory.

It needs no GPU, no weights and no other rank. It prints the peak memory, the work per token, and the bytes and calls of
each collective. The last line of stdout is JSON. rehearsal_stand_ins.py has all that differs from a real trainer.
"""

import argparse
import json
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from rehearsal_meter import Meter
from rehearsal_stand_ins import Stage
from torch.testing._internal.distributed.fake_pg import FakeStore

from reasoning_grpo.config import Config, changed, load_config
from reasoning_grpo.errors import BadInput
from reasoning_grpo.models.folders import fetch_model_config, model_settings
from reasoning_grpo.rollout.worker import PROBE_SIZES
from reasoning_grpo.tools.display import table_text
from reasoning_grpo.tools.plan.fit import make_plan
from reasoning_grpo.training.batching import synthetic_samples
from reasoning_grpo.training.fsdp.trainer import FsdpTrainer
from reasoning_grpo.training.protocol import MicroBatch, TrainerSetup

GIB = 2**30


def rehearse(config: Config, folder: Path, micro_batches: int, skew: float, kernels: bool) -> dict[str, Any]:
    system, plan = config.system, make_plan(config, folder)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=system.training_ranks)
    tokens, vocabulary = (
        max(system.micro_batch(not plan.accelerator), config.max_sequence_length),
        plan.shape.config.vocab_size,
    )
    samples = synthetic_samples(tokens, config.max_sequence_length, vocabulary)
    _, probes, length = PROBE_SIZES[torch.bfloat16]

    meter = Meter()
    with Stage(meter, skew, min(tokens, config.max_sequence_length)) as stage:
        if kernels:
            stage.use_kernels()
        trainer = FsdpTrainer(
            TrainerSetup(config, folder, torch.device("cpu"), plan.dtype, lambda _: None, plan.layout)
        )
        with stage.fake:
            meter.hold([*trainer.state().values(), *(trainer.reference.parameters() if trainer.reference else ())])
            state = meter.live_bytes
            with meter:  # the calls of Learner.update
                if config.rollout.max_lag:
                    trainer.score(synthetic_samples(probes * length, length, vocabulary))
                ones, batches = torch.ones(tokens), []
                for _ in range(micro_batches):
                    reference = trainer.score(samples, reference=True) if config.loss.kl_weight else None
                    batches.append(MicroBatch(samples, ones, ones.bool(), ones, reference_logprobs=reference))
                trainer.forward_backward(batches, tokens)
                meter.part = "optimizer"
                trainer.optimizer_step(config.optimizer.learning_rate)
    planned = make_plan(changed(config, {"system.compile": kernels}), folder).peaks["training"]
    estimate = {part: size for part, size in planned.items() if not part.startswith(("runtime", "engine"))}
    trained = tokens * micro_batches
    return {
        "layers": plan.shape.config.num_hidden_layers,
        "trainers": system.training_ranks,
        "expert_ranks": plan.layout.expert_ranks,
        "tokens": tokens,
        "micro_batches": micro_batches,
        "state_gib": state / GIB,
        "peak_gib": meter.peak_bytes / GIB,
        "plan_gib": sum(estimate.values()) / GIB,
        "flops": sum(work["flops"] for work in meter.work.values()),
        "per_token": {
            part: {name: count / trained for name, count in work.items()} for part, work in meter.work.items()
        },
        "collectives": {name: {"bytes": size, "calls": meter.calls[name]} for name, size in meter.sent.items()},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", nargs="?", default="deepseek_v3")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="default: system=64x8xh100")
    parser.add_argument("--layers", type=int, help="default: all")
    parser.add_argument("--micro-batches", type=int, default=2, help="from the second on, gradients are held too")
    parser.add_argument("--skew", type=float, default=1, help="times its fair share of tokens that the experts get")
    parser.add_argument("--kernels", action="store_true", help="count the head's Triton kernels, of system.compile")
    options = parser.parse_intermixed_args()
    if min(options.layers or 1, options.micro_batches) < 1 or options.layers == 0 or not 0 <= options.skew <= 1000:
        parser.error("counts must be positive, and --skew from 0 to 1000")
    warnings.simplefilter("ignore")
    given = {override.partition("=")[0] for override in options.overrides}
    defaults = [default for default in ("system=64x8xh100", "division=open") if default.partition("=")[0] not in given]
    try:
        config = load_config(options.benchmark, [*defaults, *options.overrides])
        settings = model_settings(fetch_model_config(config.model))
        with tempfile.TemporaryDirectory() as folder:
            settings |= {"num_hidden_layers": options.layers, "layer_types": None} if options.layers else {}
            (Path(folder) / "config.json").write_text(json.dumps(settings))
            result = rehearse(config, Path(folder), options.micro_batches, options.skew, options.kernels)
    except BadInput as error:
        parser.error(str(error))

    print(
        "One of {trainers} trainers, {layers} layers, experts divided {expert_ranks} ways, "
        "{micro_batches} micro-batches of {tokens} tokens\n"
        "Peak memory {peak_gib:.1f} GiB, of which {state_gib:.1f} is state; `plan` estimates {plan_gib:.1f}\n"
        "FLOPs {flops:.3g}".format(**result)
    )
    rows = [
        [part, f"{work['flops'] / 1e9:.3g}", f"{work['bytes'] / 1e6:.3g}", f"{work['launches']:.3g}"]
        for part, work in result["per_token"].items()
    ]
    print(table_text(rows, ["per token", "GFLOP", "MB moved", "launches"], right_aligned=(1, 2, 3)))
    rows = [[name, f"{sent['bytes'] / 1e9:.2f}", sent["calls"]] for name, sent in result["collectives"].items()]
    print(table_text(rows, ["collective", "GB sent", "calls"], right_aligned=(1, 2)))
    print(json.dumps(result))


if __name__ == "__main__":
    main()
