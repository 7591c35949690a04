"""The checks that run on the ranks, in their order."""

from typing import Literal, NamedTuple

from reasoning_grpo.tools.findings import Finding, Status


class Check(NamedTuple):
    subject: Literal["job", "engine", "trainer"]
    fix: str
    needs: tuple[str, ...] = ()  # if one of these failed, this one could only fail for the same reason


EPISODE_FIX = "An episode arrives as one sample per turn. Take each completion's length from `MicroBatch.lengths`."
CHECKS = {
    "interconnect": Check(
        "job",
        "Check the network, and NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME. NCCL_DEBUG=INFO says more. "
        "If it tells of NVLS or of multicast, set NCCL_NVLS_ENABLE=0.",
    ),
    "engine": Check(
        "engine", "Check the engine's installation and system.engine_options, or try system.engine=transformers."
    ),
    "sampling": Check(
        "engine", "Sample from the whole vocabulary at the request's temperature, with no top-k or top-p."
    ),
    "seeds": Check("engine", "Give each request its own random generator, seeded by its seed alone."),
    "sampling rule": Check("engine", "Return a log-prob for each token, at any temperature up to 2.", ("sampling",)),
    "stop tokens": Check("engine", "End a completion with any of EngineSetup.stop_ids, or else at max_new_tokens."),
    "greedy": Check("engine", "Take the likeliest token at temperature 0."),
    "episodes": Check(
        "engine",
        "A session must give each turn what `generate` would. Without `open_session`, `generate` serves episodes too.",
        ("engine", "stop tokens"),
    ),
    "new weights": Check("engine", "In load_weights, take every tensor and clear every cache.", ("engine",)),
    "sleep and wake": Check(
        "engine",
        "Check the engine's sleep and load_weights, or disaggregate it with system.rollout_ranks.",
        ("engine",),
    ),
    "scores": Check("trainer", "Check the forward pass, the temperature and the loading of the initial weights."),
    "weights": Check(
        "trainer",
        "`weights`, and `sharded_weights` if there is one, must give the fp32 weights after the last update.",
        ("scores",),
    ),
    "gradients": Check(
        "trainer",
        "Sum the token losses of all micro-batches and ranks, and divide by loss_tokens. With the FSDP trainer, try "
        "system.compile=false or system.precision=fp32, and the torch of requirements.txt.",
        ("weights",),
    ),
    "ratio and kl": Check("trainer", "Use each micro-batch's old_logprobs and reference_logprobs.", ("gradients",)),
    "loss variants": Check(
        "trainer",
        "Implement each key in the trainer's `supported_keys`, or call `MicroBatch.loss`, which has them all.",
        ("ratio and kl",),
    ),
    "episode gradients": Check("trainer", EPISODE_FIX, ("loss variants",)),
    "clipping": Check("trainer", "Scale the whole gradient down to optimizer.clip_norm before AdamW.", ("weights",)),
    "optimizer": Check("trainer", "Use the given learning rate, and each optimizer.* key.", ("gradients",)),
    "checkpoint": Check(
        "job",
        "Save and load the weights and Adam's state. Check that output_dir has room, and is shared by all nodes.",
        ("weights",),
    ),
    "weight sync": Check(
        "job", "Check the engine's load_weights, and any lower precision in system.engine_options.", ("weights",)
    ),
}


def found(status: Status, message: str, fix: str = "") -> Finding:
    """Return what a check found. Whoever runs the check fills in its name as the finding's `rule`."""
    return Finding("", message, status=status, fix=fix)


def passed_if(holds: bool, message: str) -> Finding:
    return found("passed" if holds else "failed", message)


def within(error: float, limit: float, template: str) -> Finding:
    """Pass if the error is within the limit. The message is `template`, with the error in the place of {}."""
    return passed_if(error <= limit, f"{template.format(f'{error:.1e}')} (limit {limit:g}).")
