"""The checks that run on the ranks, in their order."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeVar, get_args


class Check(NamedTuple):
    of: Literal["job", "engine", "trainer"]
    fix: str
    needs: tuple[str, ...] = ()  # if one of these failed, this one could only fail for the same reason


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
    "seeds": Check("engine", "Give each request a generator of its own, from its seed alone."),
    "stop tokens": Check("engine", "End an answer with any of EngineSetup.stop_ids, or else at max_new_tokens."),
    "greedy": Check("engine", "Take the likeliest token at temperature 0."),
    "new weights": Check("engine", "In load_weights, take every tensor and clear every cache.", ("engine",)),
    "sleep and wake": Check(
        "engine",
        "Check the engine's sleep and load_weights, or give it ranks of its own: system.rollout_ranks.",
        ("engine",),
    ),
    "scores": Check("trainer", "Check the forward pass, the temperature and the loading of the starting weights."),
    "weights": Check("trainer", "`weights` must give the fp32 weights as they are after the last update.", ("scores",)),
    "gradients": Check(
        "trainer",
        "Sum the token losses of all micro-batches and ranks, and divide by loss_tokens. With our trainer, try "
        "system.compile=false or system.precision=fp32, and the torch of requirements.txt.",
        ("weights",),
    ),
    "ratio and kl": Check("trainer", "Use each micro-batch's old_logprobs and reference_logprobs.", ("gradients",)),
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


Status = Literal["ok", "warning", "skipped", "failed"]


@dataclass(frozen=True)
class Result:
    status: Status
    detail: str
    fix: str = ""


@dataclass(frozen=True)
class Row:
    name: str
    status: Status
    detail: str
    fix: str = ""


Judged = TypeVar("Judged", Result, Row)


def worst(results: Iterable[Judged]) -> Judged:
    return max(results, key=lambda one: get_args(Status).index(one.status))


def judged(holds: bool, detail: str) -> Result:
    return Result("ok" if holds else "failed", detail)


def within(error: float, limit: float, what: str) -> Result:
    """`what` has a place for the error."""
    return judged(error <= limit, f"{what.format(f'{error:.1e}')} (limit {limit:g}).")
