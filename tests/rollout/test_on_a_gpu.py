"""What only matters on a GPU, as far as a CPU can show it. perf/rehearse_cuda.sh goes further."""

import gc
import os
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from reasoning_grpo.config import load_config
from reasoning_grpo.config.definitions import CONFIGS
from reasoning_grpo.distributed.devices import PeakMemory
from reasoning_grpo.distributed.layout import EngineLayout, Layout
from reasoning_grpo.errors import RunFailed
from reasoning_grpo.launch import stages
from reasoning_grpo.launch.stages import RankContext
from reasoning_grpo.launch.torchrun import rank_environment
from reasoning_grpo.models.folders import fetch_model_config
from reasoning_grpo.records import Problem
from reasoning_grpo.rollout.engine import EngineExtras, EngineSetup
from reasoning_grpo.rollout.transformers.engine import TransformersEngine
from reasoning_grpo.rollout.vllm.expert_loading import ExpertLayer, loading_experts
from reasoning_grpo.tools.plan.fit import make_plan
from reasoning_grpo.training.learner import Learner
from tests.refusals import refused

CUDA, GIB = torch.device("cuda", 0), 2**30


def test_no_garbage_collection_searches_the_problems(quick_cli, benchmark_file, tmp_path, monkeypatch):
    searched, update = [], Learner.update

    def counting(*arguments):
        searched.append(sum(type(one) is Problem for one in gc.get_objects()))
        return update(*arguments)

    monkeypatch.setattr(Learner, "update", counting)
    quick_cli("run", benchmark_file, "max_steps=1", f"output_dir={tmp_path}")
    assert searched == [0]


def test_the_peak_leaves_out_what_a_sleeping_engine_released(monkeypatch):
    counter = SimpleNamespace(peak=70 * GIB)
    monkeypatch.setattr(torch.accelerator, "max_memory_allocated", lambda: counter.peak)
    monkeypatch.setattr(torch.accelerator, "reset_peak_memory_stats", lambda: setattr(counter, "peak", 0))
    memory = PeakMemory(CUDA)
    for in_training, expected in ((85, 70), (119, 72)):
        memory.start_phase(released_bytes=47 * GIB)
        counter.peak = in_training * GIB
        memory.start_phase()
        assert memory.gib() == expected


@pytest.mark.parametrize(
    ("benchmark", "keys", "sleeps"),
    [
        ("openmath", ["system=8xh100"], False),
        ("openmath", ["system=8xh100", "system.engine_sleeps=true"], True),
        ("openmath", ["system=8xh100", "system.engine_sequences=4096"], True),
        ("gsm8k", ["system=1xh100"], True),
    ],
)
def test_an_engine_stays_awake_where_both_fit(benchmark, keys, sleeps):
    config = load_config(benchmark, keys)
    plan = make_plan(config, fetch_model_config(config.model))
    assert (plan.layout.engine.sleeps, plan.shortfall) == (sleeps, 0)
    assert ("engine's cache" in plan.peaks["training"]) != sleeps


@pytest.mark.parametrize("keys", [[], ["system.engine_sleeps=false"]])
def test_an_engine_that_stays_awake_takes_only_the_cache_that_it_can_use(keys):
    config = load_config("openmath", ["system=8xh100", *keys])
    plan = make_plan(config, fetch_model_config(config.model))
    full_batch = 256 * config.max_sequence_length * 28 * 2 * 2 * 128 * 2  # layers, keys and values, heads, size, bytes
    assert full_batch <= plan.layout.engine.cache_bytes == plan.peaks["training"]["engine's cache"] < 1.01 * full_batch
    held = sum(size for part, size in plan.peaks["training"].items() if part.startswith("engine"))
    assert plan.layout.engine.memory_share * 79 * GIB == pytest.approx(held)


@pytest.mark.slow
def test_an_engine_that_stays_awake_is_never_put_to_sleep(quick_cli, benchmark_file, tmp_path, monkeypatch):
    sleeps = []
    monkeypatch.setattr(TransformersEngine, "sleep", lambda self: sleeps.append(1))
    for setting, count in (("false", 0), ("null", 3)):
        quick_cli(
            "run", benchmark_file, "max_steps=2", f"system.engine_sleeps={setting}", f"output_dir={tmp_path / setting}"
        )
        assert len(sleeps) == count


def arguments(folder, dtype=torch.bfloat16, *keys):
    from reasoning_grpo.rollout.vllm.engine import engine_arguments

    return engine_arguments(EngineSetup(folder, CUDA, dtype, [0], 64, load_config("tiny", keys).system))


@pytest.mark.vllm
@pytest.mark.parametrize(("keys", "size"), [([], GIB), (["system.engine_options.gpu_memory_utilization=0.5"], None)])
def test_vllm_is_given_that_cache_unless_the_user_sets_its_memory(models, keys, size):
    from reasoning_grpo.rollout.vllm.engine import engine_arguments

    awake = EngineLayout(sleeps=False, memory_share=0.1, cache_bytes=GIB)
    setup = EngineSetup(models(), CUDA, torch.bfloat16, [0], 64, load_config("tiny", keys).system, awake)
    assert engine_arguments(setup).get("kv_cache_memory_bytes") == size


@pytest.mark.vllm
@pytest.mark.parametrize(("asked", "is_used"), [({}, False), ({"VLLM_ALLREDUCE_USE_FLASHINFER": "1"}, True)])
def test_the_all_reduce_needs_no_nvcc_unless_it_is_asked_for(monkeypatch, asked, is_used):
    from vllm import envs

    monkeypatch.setattr(os, "environ", asked)
    monkeypatch.setattr(os, "environ", rank_environment(2))
    assert envs.environment_variables["VLLM_ALLREDUCE_USE_FLASHINFER"]() is is_used


@pytest.mark.vllm
@pytest.mark.parametrize("engine", ["auto", "reasoning_grpo.rollout.vllm.engine:VllmEngine"])
def test_deepscaler_runs_without_inductor_and_the_rotary_kernel(engine):
    from vllm.config import CompilationConfig

    options = load_config("deepscaler", ["system=8xh100", f"system.engine={engine}"]).system.engine_options
    compilation = CompilationConfig(**options["compilation_config"])
    assert (compilation.backend, compilation.custom_ops) == ("eager", ["all", "-rotary_embedding"])


@pytest.mark.parametrize("engine", ["transformers", "examples.server_engine:ServerEngine"])
def test_no_other_engine_gets_those_options(engine):
    keys = [f"system.engine={engine}", "system.engine_options.block_size=8"]
    assert load_config("deepscaler", keys).system.engine_options == {"block_size": 8}


@pytest.mark.vllm
@pytest.mark.parametrize("stored_as", [torch.bfloat16, torch.int32, torch.float8_e4m3fn])
def test_a_reordered_bias_is_a_fault_only_in_a_layer_that_is_not_quantized(stored_as):
    """Marlin packs fp8 weights into int32, and permutes the layer's bias."""
    from reasoning_grpo.rollout.vllm.readback import Readback

    body = torch.nn.ModuleDict({"o_proj": torch.nn.Linear(4, 4), "norm": torch.nn.RMSNorm(4)})
    model = torch.nn.ModuleDict({"model": body}).bfloat16().requires_grad_(False)
    body.o_proj.bias.copy_(torch.arange(4))
    sent = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    body.o_proj.weight.data, body.o_proj.bias.data = body.o_proj.weight.to(stored_as), body.o_proj.bias.flip(0)
    readback = Readback(model, {name: tensor.shape for name, tensor in sent.items()}, EngineLayout(), 0)
    list(readback.sampled(sent.items()))
    if stored_as == torch.bfloat16:
        with pytest.raises(RunFailed, match=r"such as model\.o_proj\.bias"):
            readback.require_loaded()
    else:
        readback.require_loaded()
        assert readback.unread == ["model.o_proj.weight", "model.o_proj.bias"]


@pytest.mark.parametrize(("slots", "stacked"), [(3, True), (4, False)])
def test_a_layers_experts_reach_vllm_in_three_calls(slots, stacked):
    """With a slot more than it has experts, the layer is one that also holds the shared expert."""
    calls = []

    def weight_loader(held, tensor, name, shard_id, expert_id):
        calls.append((name, shard_id, expert_id, tensor.flatten().tolist()))

    parameter = torch.empty(slots)
    parameter.weight_loader = weight_loader
    module = SimpleNamespace(w13_weight=parameter, w2_weight=parameter)
    weights = {"model.norm.weight": torch.ones(1)}
    for expert in (5, 3, 4):
        for number, matrix in enumerate(["gate_proj", "up_proj", "down_proj"]):
            weights[f"model.mlp.experts.{expert}.{matrix}.weight"] = torch.tensor([[10 * number + expert]])
    passed_on = dict(loading_experts(weights.items(), [ExpertLayer("model.mlp.experts.routed", module, range(3, 6))]))
    expected = [
        ("w13_weight", "w1", 3, [3, 4, 5]),
        ("w13_weight", "w3", 3, [13, 14, 15]),
        ("w2_weight", "w2", 3, [23, 24, 25]),
    ]
    assert (list(passed_on), calls) == ((["model.norm.weight"], expected) if stacked else (list(weights), []))


@pytest.mark.vllm
def test_deepseek_routes_in_fp32_and_has_no_fp32_attention():
    folder = CONFIGS / "models/deepseek-ai/DeepSeek-V3-Base"
    assert arguments(folder)["hf_overrides"] == {"moe_router_dtype": "float32"}
    with refused("system.precision"):
        arguments(folder, torch.float32)


@pytest.mark.vllm
@pytest.mark.parametrize(
    ("capability", "keys", "backend"),
    [
        (90, [], None),
        (100, [], "FLASH_ATTN"),
        (100, ["system.engine_options.attention_config.flash_attn_version=4"], "FLASH_ATTN"),
        (100, ["system.engine_options.attention_config.backend=FLASHINFER"], None),
    ],
)
def test_blackwell_needs_no_nvcc_unless_a_backend_is_named(models, monkeypatch, capability, keys, backend):
    platform = SimpleNamespace(is_cuda=lambda: True, has_device_capability=lambda least: capability >= least)
    monkeypatch.setattr("reasoning_grpo.rollout.vllm.engine.current_platform", platform)
    assert arguments(models(), torch.bfloat16, *keys).get("attention_backend") == backend


@pytest.mark.vllm
def test_a_worker_connects_to_the_trainers_without_vllms_nccl_settings(models, job, monkeypatch):
    from vllm.utils import nccl

    from reasoning_grpo.rollout.vllm.engine import VllmEngine

    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(nccl, "_unpinned_env", None)
    monkeypatch.setattr(nccl, "_nccl_has_no_cache", lambda: True)
    nccl.pin_nccl_env({"NCCL_MAX_NCHANNELS": "1"})
    seen, engine = [], object.__new__(VllmEngine)
    feed = SimpleNamespace(connect=lambda device: seen.append(os.environ.get("NCCL_MAX_NCHANNELS")))
    rank = RankContext(load_config("tiny"), None, models(), replace(job, feed=feed), Layout(2, 1))
    stages._start_weight_sync(rank, EngineExtras.of(engine))
    assert (seen, os.environ["NCCL_MAX_NCHANNELS"]) == ([None], "1")
