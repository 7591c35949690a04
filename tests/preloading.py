"""What the parent of warm starts imports, so that none of its forks has to. See warm_python.py."""

import importlib
import pkgutil

TORCH_AND_TRANSFORMERS = [
    "torch._inductor.config",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.launcher",
    "torch.nn.attention.flex_attention",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
]
VLLM = ["vllm.entrypoints.llm", "vllm.v1.engine.core", "vllm.v1.worker.cpu_worker", "vllm.v1.worker.cpu_model_runner"]
VLLM_MODELS = [
    "deepseek_v2:DeepseekV3ForCausalLM",
    "llama:LlamaForCausalLM",
    "mistral:MistralForCausalLM",
    "mixtral:MixtralForCausalLM",
    "qwen2:Qwen2ForCausalLM",
    "qwen3_moe:Qwen3MoeForCausalLM",
]
NEED_MORE = ("vllm", "softmax_kernels")  # parts of our package that import vLLM or Triton


def libraries():
    for name in TORCH_AND_TRANSFORMERS:
        importlib.import_module(name)


def package():
    libraries()
    for module in pkgutil.walk_packages(importlib.import_module("reasoning_grpo").__path__, "reasoning_grpo."):
        if not any(part in module.name for part in NEED_MORE):
            importlib.import_module(module.name)
    importlib.import_module("matplotlib.backends.backend_svg")


def vllm():
    package()
    for name in VLLM:
        importlib.import_module(name)
    from vllm import ModelRegistry

    # Given only a model's name, vLLM would start a new process to inspect its class.
    for model in VLLM_MODELS:
        ModelRegistry.register_model(
            model.partition(":")[2], pkgutil.resolve_name(f"vllm.model_executor.models.{model}")
        )
