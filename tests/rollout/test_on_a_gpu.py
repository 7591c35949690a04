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
from reasoning_grpo.distributed.layout import Layout
from reasoning_grpo.errors import BadInput
from reasoning_grpo.models.files import fetch_model_config
from reasoning_grpo.records import Problem
from reasoning_grpo.rollout.engine import EngineExtras, EngineSetup
from reasoning_grpo.rollout.transformers.engine import TransformersEngine
from reasoning_grpo.runtime.launch import stages
from reasoning_grpo.runtime.launch.context import RankContext
from reasoning_grpo.tools.plan.plan import make_plan
from reasoning_grpo.training.learner import Learner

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
def test_deepseek_routes_in_fp32_and_has_no_fp32_attention():
    folder = CONFIGS / "models/deepseek-ai/DeepSeek-V3-Base"
    assert arguments(folder)["hf_overrides"] == {"moe_router_dtype": "float32"}
    with pytest.raises(BadInput, match="no fp32 kernel"):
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
