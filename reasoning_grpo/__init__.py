"""An MLCommons-style benchmark: the time to teach a language model to reason with GRPO."""

from typing import TYPE_CHECKING, Any

from reasoning_grpo.algorithm.advantages import group_advantages
from reasoning_grpo.algorithm.selection import select_candidates

if TYPE_CHECKING:
    from reasoning_grpo.algorithm.loss import policy_loss, token_advantages

__version__ = "0.5.0"
__all__ = ["group_advantages", "policy_loss", "select_candidates", "token_advantages"]


def __getattr__(name: str) -> Any:
    # The loss needs torch, which `--help` and `check` must not wait for.
    if name in ("policy_loss", "token_advantages"):
        from reasoning_grpo.algorithm import loss

        return getattr(loss, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
