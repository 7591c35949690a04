"""How many ranks make one engine."""

from dataclasses import dataclass
from pathlib import Path

from reasoning_grpo.config.schema import SystemConfig
from reasoning_grpo.distributed.devices import accelerator_bytes
from reasoning_grpo.errors import BadInput

# The most of an engine's memory that weights may take, so that the rest can hold its cache.
WEIGHTS_SHARE = 0.75


@dataclass(frozen=True)
class EngineLayout:
    ranks: int = 1
    expert_parallel: bool = False

    def own_experts(self, rank: int, experts: int) -> range:
        """Those of which this generating rank holds any part, as vLLM deals them out."""
        if not self.expert_parallel:
            return range(experts)
        each, spare = divmod(experts, self.ranks)
        first, stop = (seat * each + min(seat, spare) for seat in (rank % self.ranks, rank % self.ranks + 1))
        return range(first, stop)


def engine_layout(system: SystemConfig, model_folder: Path) -> EngineLayout:
    memory, ranks = accelerator_bytes(system), system.engine_tensor_parallel
    if ranks == 1 or system.generating_ranks == 1 or system.engine == "transformers" or not (ranks or memory):
        return EngineLayout()
    from reasoning_grpo.models.shape import model_shape  # slow to import

    shape = model_shape(model_folder)
    heads = shape.config.num_attention_heads
    key_heads = getattr(shape.config, "num_key_value_heads", heads)
    possible = [
        size
        for size in range(1, heads + 1)
        if system.generating_ranks % size == heads % size == 0 and (key_heads % size == 0 or size % key_heads == 0)
    ]
    if ranks is None:
        weights = shape.count() * (4 if system.full_precision(on_cpu=False) else 2)
        room = WEIGHTS_SHARE * system.engine_memory * (memory or 0)
        ranks = next((size for size in possible if weights / size <= room), possible[-1])
    elif ranks not in possible:
        raise BadInput(
            f"system.engine_tensor_parallel={ranks} does not divide the model's {heads} attention heads and "
            f"{key_heads} key heads. Choose from {', '.join(map(str, possible))}."
        )
    return EngineLayout(ranks, system.engine_expert_parallel and shape.has_experts and ranks > 1)
