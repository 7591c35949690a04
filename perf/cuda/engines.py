"""Usage: engines.py CARD BENCHMARK:SYSTEM ...

vLLM takes our arguments, builds its CUDA classes on the meta device as a job's last rank, and reloads them from the
stream that our sync plans for that rank.
"""

import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import Mock, patch

import torch
import torch.distributed as dist
from cards import CARDS
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.testing._internal.distributed.fake_pg import FakeStore

from reasoning_grpo.config import load_config
from reasoning_grpo.distributed.transfer_plan import ExpertExchange, TransferPlan, plan_transfers
from reasoning_grpo.launch.torchrun import rank_environment
from reasoning_grpo.models.folders import fetch_model_config
from reasoning_grpo.models.weights import checkpoint_views
from reasoning_grpo.rollout.engine import EngineSetup
from reasoning_grpo.tools.bench.measurement import initial_weights
from reasoning_grpo.tools.plan.fit import make_plan


class OnMeta(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = {name: value for name, value in (kwargs or {}).items() if name != "pin_memory"}
        if isinstance(options.get("device"), int) or str(options.get("device")).startswith("cuda"):
            options["device"] = "meta"
        return func(*args, **options)


def pretend(card: SimpleNamespace) -> None:
    """Pretend to have the card. Call this before anything asks vLLM for its platform."""
    from vllm import platforms
    from vllm.third_party import pynvml

    answers = {
        "nvmlInit": None,
        "nvmlShutdown": None,
        "nvmlDeviceGetCount": 8,
        "nvmlDeviceGetHandleByIndex": 0,
        "nvmlDeviceGetName": card.name,
        "nvmlDeviceGetCudaComputeCapability": (card.major, card.minor),
        "nvmlDeviceGetMemoryInfo": SimpleNamespace(total=card.total_memory),
    }
    for name, answer in answers.items():
        patch.object(pynvml, name, return_value=answer).start()
    patch.object(platforms, "_current_platform", None).start()
    assert platforms.current_platform.is_cuda()

    from vllm.model_executor.layers.fused_moe import expert_map_manager as experts

    for owner, name, answer in (
        (torch.cuda, "current_device", 0),
        (torch.accelerator, "current_device_index", 0),
        (torch.cuda, "get_device_capability", (card.major, card.minor)),
        (torch.cuda, "get_device_properties", card),
        (torch.cuda, "Stream", Mock()),
        (torch.cuda, "Event", Mock()),
        (experts.ExpertMapManager, "get_compressed_map_string", ""),
    ):
        patch.object(owner, name, return_value=answer).start()
    determine_map = experts.determine_expert_map

    def map_on_the_host(*arguments: Any, **options: Any) -> Any:
        with torch.device("cpu"):  # the loader reads this table
            return determine_map(*arguments, **options)

    patch.object(experts, "determine_expert_map", map_on_the_host).start()
    torch.fx.experimental._config.meta_nonzero_assume_all_nonzero = True


def group(size: int) -> SimpleNamespace:
    """Imitate one of vLLM's process groups, in which this rank is the last."""
    place = {"world_size": size, "rank": size - 1, "rank_in_group": size - 1, "local_rank": 0, "unique_name": "group"}
    devices = SimpleNamespace(size=lambda: size, rank=lambda: size - 1)
    links = {"device_group": devices, "cpu_group": None, "device_communicator": None}
    return SimpleNamespace(**place, **links, is_first_rank=size == 1, is_last_rank=True)


def planned_stream(plan: TransferPlan) -> Iterator[tuple[str, Tensor]]:
    for transfer in plan.transfers:
        if isinstance(transfer, ExpertExchange):
            wanted = plan.wanted(plan.layout.generators[-1], transfer)
            yield from checkpoint_views(transfer.name, transfer.like[wanted.start : wanted.stop].clone(), wanted.start)
        else:
            yield from ((name, like.clone()) for name, like in transfer)


def rehearse(benchmark: str, system: str) -> str:
    from vllm import EngineArgs, envs
    from vllm.config import set_current_vllm_config
    from vllm.distributed import parallel_state
    from vllm.model_executor.model_loader.reload.inplace import reload_weights
    from vllm.model_executor.model_loader.utils import initialize_model, process_weights_after_loading
    from vllm.usage.usage_lib import UsageContext
    from vllm.utils.torch_utils import set_default_torch_dtype

    from reasoning_grpo.rollout.vllm.engine import engine_arguments
    from reasoning_grpo.rollout.vllm.expert_loading import expert_layers, loading_experts
    from reasoning_grpo.rollout.vllm.readback import Readback

    config = load_config(benchmark, [f"system={system}"])
    folder = fetch_model_config(config.model)
    plan, ranks = make_plan(config, folder), config.system.generating_ranks
    engine, device = plan.layout.engine, torch.device("cuda", 0)
    transfers = plan_transfers(folder, plan.layout, plan.dtype, config.system.sync_bucket_mib)
    with ExitStack() as stack:
        bare, _ = stack.enter_context(initial_weights(folder, are_random=True))  # as under `bench`
        setup = EngineSetup(bare, device, plan.dtype, [1], config.max_sequence_length, config.system, engine, True)
        os.environ.update(RANK=str(ranks - 1), WORLD_SIZE=str(ranks), LOCAL_RANK="0")
        dist.init_process_group("fake", store=FakeStore(), rank=ranks - 1, world_size=ranks)
        stack.callback(dist.destroy_process_group)
        settings = EngineArgs(**engine_arguments(setup)).create_engine_config(UsageContext.LLM_CLASS)
        sizes = {"_WORLD": ranks} | dict.fromkeys(["_TP", "_EP", "_ETP"], engine.ranks)
        for name, size in (sizes | dict.fromkeys(["_PP", "_DP", "_DCP", "_PCP"], 1)).items():
            stack.enter_context(patch.object(parallel_state, name, group(size), create=True))
        stack.enter_context(OnMeta())
        with set_current_vllm_config(settings), set_default_torch_dtype(plan.dtype), torch.device("meta"):
            model = initialize_model(settings)
            process_weights_after_loading(model, settings.model_config, torch.device("meta"))
        shapes = {name: tensor.shape for name, tensor in planned_stream(transfers)}
        readback = Readback(model, shapes, engine, ranks - 1)
        stream = readback.sampled(planned_stream(transfers))
        reload_weights(settings, model, loading_experts(stream, expert_layers(model, engine, ranks - 1)), None, True)

    assert not envs.VLLM_ALLREDUCE_USE_FLASHINFER, "FlashInfer's all-reduce would need nvcc"
    assert settings.model_config.runner_type == "generate"
    assert next(stream, None) is None, "vLLM did not take the whole stream"
    assert not readback.unread, f"the guard cannot read back {readback.unread[0]}"
    held, estimate = sum(weight.nbytes for weight in model.parameters()), plan.peaks["generating"]["engine's weights"]
    assert held < settings.cache_config.gpu_memory_utilization * plan.capacity, "the weights leave no room for a cache"
    backends = {layer.attn_backend.get_name() for layer in model.modules() if hasattr(layer, "attn_backend")}
    assert "FLASHINFER" not in backends, "FlashInfer would need nvcc"
    return (
        f"took {len(shapes):,} tensors, and holds {held / 2**30:.1f} GiB where `plan` has {estimate / 2**30:.1f}; "
        f"{', '.join(sorted(backends))}; {'sleeps' if settings.model_config.enable_sleep_mode else 'stays awake'}"
    )


def main(card: str, *pairs: str) -> int:
    os.environ.update(rank_environment(1))
    # As in our image, there is no nvcc.
    folders = os.environ["PATH"].split(os.pathsep)
    os.environ["PATH"] = os.pathsep.join(folder for folder in folders if not Path(folder, "nvcc").exists())
    os.environ["CUDA_HOME"] = os.devnull
    pretend(CARDS[card])
    failures = 0
    for pair in pairs:
        try:
            outcome = rehearse(*pair.split(":"))
        except Exception:
            outcome, failures = f"FAILED\n{traceback.format_exc()}", failures + 1
        print(f"vLLM on a {card.upper()}, {pair.replace(':', ' on ')}: {outcome}", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
