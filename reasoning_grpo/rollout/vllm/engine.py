"""vLLM inside a torchrun rank."""

import dataclasses
import difflib
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import torch
from pydantic import ValidationError
from vllm import LLM, EngineArgs, SamplingParams
from vllm.inputs import tokens_input
from vllm.platforms import current_platform
from vllm.sampling_params import RequestOutputKind
from vllm.utils.nccl import unpinned_nccl_env

from reasoning_grpo.config.engine_options import lowered_precisions, names_attention_backend, require_allowed_options
from reasoning_grpo.config.keys import Conflict
from reasoning_grpo.config.schema import SystemConfig
from reasoning_grpo.errors import BadInput, RunFailed
from reasoning_grpo.models.families import Family
from reasoning_grpo.models.folders import context_length, model_settings
from reasoning_grpo.models.shape import model_shape
from reasoning_grpo.models.weights import (
    Checksums,
    WeightStream,
    checkpoint_tensors,
    checksummed,
    require_complete,
)
from reasoning_grpo.records import Completion, Request
from reasoning_grpo.rollout.engine import EngineSetup
from reasoning_grpo.rollout.vllm.expert_loading import expert_layers, loading_experts
from reasoning_grpo.rollout.vllm.readback import Readback


def supports(device: torch.device) -> bool:
    return bool(current_platform.device_type == device.type)


def engine_arguments(setup: EngineSetup) -> dict[str, Any]:
    """Return the arguments of `vllm.LLM`, before system.engine_options are applied."""
    system, family = setup.system, model_shape(setup.model_folder).family
    overrides = dict(family.for_vllm)
    if setup.max_length > model_settings(setup.model_folder).get("max_position_embeddings", setup.max_length):
        overrides["max_position_embeddings"] = context_length(setup.model_folder)  # vLLM does not apply YaRN to it
    arguments = {
        "model": str(setup.model_folder),
        "dtype": str(setup.dtype).removeprefix("torch."),
        "distributed_executor_backend": "external_launcher",
        "tensor_parallel_size": setup.layout.ranks,
        "enable_expert_parallel": setup.layout.expert_parallel,
        "max_model_len": setup.max_length,
        "max_num_seqs": system.engine_sequences,
        "enable_prefix_caching": True,
        "skip_tokenizer_init": True,
        "generation_config": "vllm",  # the model's own may switch on top-k or top-p
        "logprobs_mode": "processed_logprobs",  # the default ignores the temperature
        "hf_overrides": overrides,
        "seed": 0,
        "use_tqdm_on_load": False,
    }
    if setup.starts_blank:
        arguments |= {"load_format": "dummy", "hf_overrides": overrides | {"quantization_config": None}}
    return arguments | (cpu_arguments(system, family) if setup.device.type == "cpu" else _gpu_arguments(setup, family))


def cpu_arguments(system: SystemConfig, family: Family) -> dict[str, Any]:
    arguments = {
        "enforce_eager": True,
        "kv_cache_memory_bytes": int(system.engine_cpu_cache_gib * 2**30),
        "block_size": 32,  # a group shares its prompt in whole blocks, and the default block holds 128 tokens
        "enable_chunked_prefill": False,  # a seeded request whose prompt is split crashes there
        "worker_cls": "reasoning_grpo.rollout.vllm.cpu.Worker",
    }
    # With AMX, vLLM would choose a kernel that has no fp32, and whose packed weights cannot be read back.
    if family.has_latent_attention and not names_attention_backend(system.engine_options):
        arguments["attention_backend"] = "CPU_MLA"
    return arguments


def _gpu_arguments(setup: EngineSetup, family: Family) -> dict[str, Any]:
    system, is_fp32 = setup.system, setup.dtype == torch.float32
    if is_fp32 and family.has_latent_attention:
        cause = "On a GPU, vLLM has no fp32 kernel for this model's latent attention."
        raise BadInput(cause, "Set system.precision=bfloat16.", key="system.precision")
    arguments: dict[str, Any] = {
        "gpu_memory_utilization": setup.layout.memory_share or system.engine_memory,
        "enable_sleep_mode": setup.layout.sleeps and not system.rollout_ranks,
    }
    if setup.layout.cache_bytes and "gpu_memory_utilization" not in system.engine_options:  # this would override that
        arguments["kv_cache_memory_bytes"] = setup.layout.cache_bytes
    # From Blackwell on, vLLM would choose FlashInfer, which builds its kernels with an nvcc that few hosts have.
    is_ours_to_choose = not (is_fp32 or family.has_latent_attention or names_attention_backend(system.engine_options))
    if is_ours_to_choose and current_platform.is_cuda() and current_platform.has_device_capability(100):
        arguments["attention_backend"] = "FLASH_ATTN"
    return arguments


def sampling_parameters(request: Request, stop_ids: list[int]) -> SamplingParams:
    """Ask for one candidate. With n > 1, vLLM would count seeds up from the first."""
    return SamplingParams(
        seed=request.seed,
        temperature=request.temperature,
        max_tokens=request.max_new_tokens,
        stop_token_ids=stop_ids,
        ignore_eos=True,  # only our stop ids end a completion
        logprobs=0,
        flat_logprobs=True,  # or each token would get a dict and an object
        detokenize=False,
    )


class VllmEngine:
    name = "vllm"
    takes_own_experts = True  # it would keep the others too, until their whole layer had come

    def __init__(self, setup: EngineSetup) -> None:
        system = setup.system
        try:
            require_allowed_options(system.engine_options)  # a config that names a subclass has not been checked
        except Conflict as conflict:
            raise BadInput(f"{conflict}.", key=conflict.key) from conflict
        self._on_cpu = setup.device.type == "cpu"
        self._stop_ids = setup.stop_ids
        model, rank = model_shape(setup.model_folder).model, torch.distributed.get_rank()
        expected = checkpoint_tensors(model, lambda count: setup.layout.own_experts(rank, count))
        self._shapes = {name: tensor.shape for name, tensor in expected.items()}
        self._layout = setup.layout
        self.checksums = Checksums()
        self._asleep = False
        self.released_bytes = 0
        self.precisions = lowered_precisions(system.engine_options)
        self.llm = _start(engine_arguments(setup), given=system.engine_options)

    def shared_connections(self) -> AbstractContextManager[None]:
        """Unpin NCCL's settings. Batch invariance pins them in this process alone, and ranks that differ hang."""
        return unpinned_nccl_env()

    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        self._require_awake()
        sampling = [sampling_parameters(request, self._stop_ids) for request in requests]
        prompts = [{"prompt_token_ids": request.prompt_ids} for request in requests]
        results = self.llm.generate(prompts, sampling, use_tqdm=False)
        return [_completion(result.outputs[0]) for result in results]

    def open_session(self, max_lengths: Sequence[int]) -> "VllmSession":
        self._require_awake()
        return VllmSession(self.llm, self._stop_ids)

    def _require_awake(self) -> None:
        if self._asleep:
            raise RunFailed("vLLM was asked to generate after it slept and before it got new weights.")

    def load_weights(self, weights: WeightStream) -> None:
        waking = self._asleep and not self._on_cpu
        if waking:
            torch.accelerator.empty_cache()
            self.llm.wake_up(tags=["weights"])
        stream = self.readback.sampled(checksummed(require_complete(weights, self._shapes), self.checksums))
        self.llm.collective_rpc(self._reload, kwargs={"weights_iterator": stream})
        if next(stream, None):
            raise RunFailed("The weight sync failed: vLLM's reload ended before it had taken all the weights.")
        self.readback.require_loaded()
        if waking:
            torch.accelerator.empty_cache()
            self.llm.wake_up(tags=["kv_cache"])
        if not self.llm.reset_prefix_cache(reset_connector=True):  # kv_offloading_size keeps keys in a connector
            raise RunFailed("vLLM could not reset its prefix cache, so it would mix old weights with new.")
        self._asleep = False

    def _reload(self, worker: Any, weights_iterator: WeightStream) -> None:
        layers = expert_layers(worker.get_model(), self._layout, torch.distributed.get_rank())
        worker.reload_weights(weights_iterator=loading_experts(weights_iterator, layers))

    @cached_property
    def readback(self) -> Readback:
        rank = torch.distributed.get_rank()
        (readback,) = self.llm.apply_model(lambda model: Readback(model, self._shapes, self._layout, rank))
        if (unread := readback.unread) and rank == 0:
            print(
                f"Note: vLLM holds {len(unread)} of {len(self._shapes)} tensors in a form that cannot be read back "
                f"after a sync, such as {unread[0]}.",
                flush=True,
            )
        return readback

    def sleep(self) -> None:
        if not self._on_cpu:  # the CPU backend has no sleep mode
            from vllm.device_allocator.cumem import CuMemAllocator

            self.llm.sleep(level=2)
            self.released_bytes = CuMemAllocator.get_instance().get_current_usage()
        self._asleep = True

    def close(self) -> None:
        # Left to the interpreter's exit, this would fail on process groups that are already gone.
        self.llm.llm_engine.engine_core.shutdown()


class VllmSession:
    """Implements `Session`. A turn is a request of its own, and finds the earlier ones' keys in the prefix cache."""

    def __init__(self, llm: Any, stop_ids: list[int]) -> None:
        self._llm, self._stop_ids = llm, stop_ids

    def submit(self, episode: int, request: Request) -> None:
        parameters = sampling_parameters(request, self._stop_ids)
        parameters.output_kind = RequestOutputKind.FINAL_ONLY
        self._llm.llm_engine.add_request(str(episode), tokens_input(request.prompt_ids), parameters)

    def release(self, episode: int) -> None:
        """Do nothing, since vLLM evicts cached blocks as it needs room."""

    def step(self) -> dict[int, Completion] | None:
        engine = self._llm.llm_engine
        if not engine.has_unfinished_requests():
            return None
        return {int(result.request_id): _completion(result.outputs[0]) for result in engine.step() if result.finished}


def _start(arguments: dict[str, Any], given: dict[str, Any]) -> Any:
    try:
        return LLM(**arguments | _known(given))
    except ValidationError as error:
        if not given:
            raise
        reasons = "; ".join(f"{'.'.join(map(str, fault['loc']))} {fault['msg']}".strip() for fault in error.errors())
        raise BadInput(f"vLLM refused its arguments: {reasons}. Check system.engine_options.") from error


def _known(options: dict[str, Any]) -> dict[str, Any]:
    arguments = [field.name for field in dataclasses.fields(EngineArgs)]
    for name in options.keys() - arguments:
        (nearest,) = difflib.get_close_matches(name, arguments, n=1, cutoff=0)
        raise BadInput(f"system.engine_options.{name} is not an argument of this vLLM. Did you mean {nearest}?")
    return options


def _completion(output: Any) -> Completion:
    flat = output.logprobs
    logprobs = [flat.logprobs[start] for start in flat.start_indices]  # at each position the sampled token is first
    return Completion(list(output.token_ids), logprobs, finished=output.finish_reason == "stop")
