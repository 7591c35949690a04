import json
import re
import subprocess
from statistics import fmean

import pytest

from reasoning_grpo.config import load_config
from reasoning_grpo.config.definitions import shipped
from reasoning_grpo.config.schema import KEYS
from reasoning_grpo.config.yaml_values import read_yaml_values
from reasoning_grpo.models.folders import fetch_model_config
from reasoning_grpo.tools.plan.fit import make_plan
from reasoning_grpo.tools.plan.step_time import (
    DENSE_TENSOR_SECONDS,
    EXPERT_MATRIX_SECONDS,
    Segment,
    _Engine,
    synthetic_lengths,
)
from tests.processes import DEADLINE, ROOT, python
from tests.training.parity import make_learner


def plan(cli, *arguments):
    status, out, err = cli("plan", "--json", *arguments)
    assert status in (0, 1), err
    result = json.loads(out)
    assert result["fits"] == (status == 0)
    return result


@pytest.mark.parametrize("system", shipped("systems"))
def test_a_system_file_is_free_and_combines_with_any_benchmark(system, monkeypatch):
    # The host that the README asks for.
    monkeypatch.setattr("os.sysconf", {"SC_PHYS_PAGES": 8, "SC_PAGE_SIZE": 2**30}.get)
    assert {KEYS[key].kind for key in read_yaml_values(shipped("systems")[system])} == {"free"}
    for benchmark in shipped("benchmarks"):
        config = load_config(benchmark, [f"system={system}"])
        assert config.division == "closed"
        fits = not make_plan(config, fetch_model_config(config.model)).shortfall
        if system == "cpu":
            assert fits == (benchmark in ("tiny", "puzzle", "guess"))
        else:
            assert fits == (config.system.ranks >= {"deepseek_v3": 512, "qwen3_30b": 32}.get(benchmark, 1))


@pytest.mark.slow
def test_deepseek_v3_fits_512_gpus(cli):
    result = plan(cli, "deepseek_v3", "system=64x8xh100")
    assert result["fits"]
    assert (round(result["parameters"] / 1e9), result["engine_ranks"], result["expert_ranks"]) == (671, 32, 128)
    assert 1 < result["gib"]["generating"]["weights being reloaded"] < 4  # its own experts, and not all 21 GiB
    local_experts, dense = 58 * 8 * 3 * 2048 * 7168 * 2, (result["parameters"] - 58 * 256 * 3 * 2048 * 7168) * 2
    assert result["sync_gb"]["most_received"] == pytest.approx((local_experts + dense) / 1e9)
    assert max(result["sync_gb"].values()) < 100
    out = cli("plan", "deepseek_v3", "system=64x8xh100", "--network-gb=10")[1]
    assert "4 × 32 (engines × ranks), disaggregated, with expert parallelism" in out
    (sync,) = re.findall(r"weight sync ([\d.]+)", out)
    assert 0 < float(sync) - max(result["sync_gb"].values()) / 10 < 1  # the rest is time in Python
    assert "estimates, not measurements" in out


@pytest.mark.slow
def test_deepseek_v3_needs_expert_parallelism(cli):
    assert plan(cli, "deepseek_v3", "system=64x8xh100", "system.expert_ranks=1")["change"] == {
        "system.expert_ranks": None
    }
    status, _, err = cli("plan", "deepseek_v3", "system=64x8xh100", "system.expert_ranks=3")
    assert (status, "does not divide the model's 256 experts" in err) == (2, True)


@pytest.mark.slow
@pytest.mark.usefixtures("warm_start")
def test_the_rehearsal_agrees_with_the_plan_and_with_arithmetic():
    program = [python(), ROOT / "perf/rehearse.py", "--layers=5"]
    result = json.loads(subprocess.check_output(program, timeout=DEADLINE).splitlines()[-1])
    assert result["peak_gib"] == pytest.approx(result["plan_gib"], rel=0.15)
    # Two layers have experts. Each micro-batch has the reference's pass, the policy's, its recomputation and the
    # backward pass; the probe makes one more, of 256 tokens. In each, 8 copies of every token go out and come back.
    exchanges = 2 * 2 * (2 * 4 + 1)
    sent = 2 * 2 * (2 * 4 * 4096 + 256) * 8 * 7168 * 2 * 127 / 128
    assert result["collectives"]["all-to-all over 128"] == {"bytes": pytest.approx(sent, rel=1e-3), "calls": exchanges}


@pytest.mark.slow
@pytest.mark.usefixtures("warm_start")
def test_the_heads_kernels_make_three_products_and_move_14_bytes_per_logit():
    program = [python(), ROOT / "perf/rehearse.py", "gsm8k_small", "system=1xh100", "--layers=1", "--kernels"]
    result = json.loads(subprocess.check_output(program, timeout=DEADLINE).splitlines()[-1])
    head, vocabulary, width = result["per_token"]["head"], 151_936, 896
    assert head["flops"] == pytest.approx(3 * 2 * vocabulary * width, rel=0.01)
    assert head["bytes"] == pytest.approx(14 * vocabulary, rel=0.08)  # the rest is the head's weights
    assert result["peak_gib"] == pytest.approx(result["plan_gib"], rel=0.15)


@pytest.mark.slow
def test_saving_deepseek_v3_gathers_no_whole_layer_of_experts(cli):
    assert plan(cli, "deepseek_v3", "system=64x8xh100")["gib"]["saving"]["gathered weights"] < 8  # a layer has 42


@pytest.mark.slow
@pytest.mark.parametrize("memory", [40, 16])
def test_the_advice_makes_it_fit(cli, memory):
    small = ["gsm8k", f"system.device_memory_gib={memory}"]
    result = plan(cli, *small)
    assert not result["fits"]
    assert "It would with: system." in cli("plan", *small)[1]
    assert plan(cli, *small, *(f"{key}={json.dumps(value)}" for key, value in result["change"].items()))["fits"]


@pytest.mark.parametrize("lag", ["rollout.max_lag=0", "rollout.max_lag=15"])
def test_the_state_is_that_of_a_real_trainer(cli, benchmark_file, models, job, lag):
    parts = plan(cli, benchmark_file, lag)["gib"]["training"]
    estimate = parts["weights and Adam's state"] * 2**30
    state = make_learner(models(), job, lag)[1].trainer.state()
    assert estimate == sum(tensor.nbytes for tensor in state.values() if tensor.ndim)


LONG_TAIL = ["openmath", "system=8xh100", "model.name=Qwen/Qwen3-8B", "prompts_per_step=64", "loss.kl_weight=0"]
LONG_TAIL += ["rollout.max_new_tokens=32768", "bench.median_tokens=4096", "bench.prompt_tokens=200", "bench.spread=0.4"]
LONG_TAIL += ["bench.problem_spread=0.7", "system.activation_checkpointing=true", "system.engine_memory=0.8"]


def seconds(cli, nodes, *settings):
    return plan(cli, *LONG_TAIL, f"system.nodes={nodes}", f"system.ranks={8 * nodes}", *settings)["estimated_seconds"]


def test_no_number_of_gpus_is_faster_than_the_longest_completion(cli):
    """Each of its tokens reads the weights and the completion so far. Nearly every step has one of 32,768 tokens."""
    alone = 32768 * (2 * 8.19e9 + 147456 * 32768 / 2) / 2500e9
    assert 0.9 * alone < seconds(cli, 32)["generation"] < 1.2 * alone


@pytest.mark.slow
def test_segments_hide_the_tail_and_disaggregated_workers_overlap_only_with_spare_staleness(cli):
    whole, segmented = seconds(cli, 4), seconds(cli, 4, "rollout.segments=8", "rollout.max_lag=7")
    assert (whole["training"], whole["step"] > 2.3 * segmented["step"]) == (segmented["training"], True)
    for lag, combined in ((1, sum), (2, max)):
        split = seconds(cli, 4, "system.rollout_ranks=16", "rollout.segments=2", f"rollout.max_lag={lag}")
        assert split["step"] == pytest.approx(combined([split["generation"], split["training"]]) + split["weight_sync"])


def test_the_simulated_engine_matches_a_worked_example():
    """A prefill costs 1 per token. A decode pass costs 100, plus 1 per cached token."""
    engine = object.__new__(_Engine)
    engine._prefill, engine._decode_pass = lambda context: context, lambda count, cached: 100 + cached
    engine._slots, engine._cache_tokens = 2, 99
    # The third begins when the second ends, after 2 passes.
    assert engine.seconds([Segment(10, 4), Segment(10, 2), Segment(10, 2)]) == 30 + 4 * 100 + (4 * 12 + 2 * 2 * 11)
    # After 2 passes the cache is full, and the second is prefilled again once the first has ended.
    engine._cache_tokens = 24
    assert engine.seconds([Segment(10, 4), Segment(10, 4)]) == 32 + 6 * 100 + 2 * 4 * 12


@pytest.mark.slow
def test_only_a_job_on_several_nodes_pays_for_the_network(cli):
    def sync(nodes, *rates):
        job = ["openmath", "system=8xh100", f"system.nodes={nodes}", f"system.ranks={8 * nodes}"]
        return plan(cli, *job, *rates)["estimated_seconds"]["weight_sync"]

    host = 338 * DENSE_TENSOR_SECONDS
    assert sync(1) == sync(1, "--network-gb=1") == pytest.approx((sync(1, "--nvlink-gb=35") - host) / 10 + host)
    assert sync(2, "--network-gb=1") - host == pytest.approx((sync(2) - host) * 350 / 8)


@pytest.mark.parametrize(("expert_parallel", "own_experts"), [("true", 64), ("false", 128)])
def test_a_sync_pays_for_each_tensor_however_fast_the_links(cli, expert_parallel, own_experts):
    job = ["qwen3_30b", "system=4x8xh100", f"system.engine_expert_parallel={expert_parallel}"]
    sync = plan(cli, *job, "--network-gb=1e6", "--nvlink-gb=1e6")["estimated_seconds"]["weight_sync"]
    assert sync == pytest.approx(435 * DENSE_TENSOR_SECONDS + 48 * 3 * own_experts * EXPERT_MATRIX_SECONDS, rel=1e-3)


def test_fp8_halves_the_projections_and_the_cache(cli):
    def engine(*keys):
        parts = plan(cli, "openmath", "system=8xh100", *keys)["gib"]["generating"]
        return parts["engine's weights"] * 2**30, parts["engine's cache"] * 2**30

    fp8 = ["system.engine_options.quantization=fp8", "system.engine_options.kv_cache_dtype=fp8"]
    weights, cache = engine()
    projections = 28 * 1536 * (2 * 1536 + 2 * 256 + 3 * 8960)
    assert engine(*fp8) == (weights - projections, cache / 2)
    assert engine(*fp8, "system.engine=transformers") == (weights, cache)  # it ignores them


@pytest.mark.slow
def test_the_transformers_engine_takes_a_cache_up_to_its_cap_and_frees_it(cli):
    def memory(*keys):
        return plan(cli, "deepscaler", "system=1xh100", "system.engine=transformers", *keys)["gib"]

    full, few = memory(), memory("system.engine_sequences=8")
    assert full["generating"]["engine's weights"] + full["generating"]["engine's cache"] == pytest.approx(0.5 * 79)
    assert few["generating"]["engine's cache"] == pytest.approx(8 * 8192 * 28 * 2 * 2 * 128 * 2 / 2**30, rel=0.01)
    for gib in (full, few):
        assert [part for part in gib["training"] if part.startswith("engine")] == ["engine's weights"]


def test_the_moe_benchmarks_work_has_the_size_of_the_published_step():
    steps = synthetic_lengths(load_config("qwen3_30b"))
    assert fmean(length for step in steps for group in step for length in group) == pytest.approx(3100, rel=0.01)
    assert load_config("qwen3_30b", ["division=open", "rollout.max_new_tokens=512"]).bench.median_tokens is None


def test_completions_that_the_model_cannot_hold_are_refused(cli):
    status, _, err = cli("plan", "gsm8k", "system=1xh100", "rollout.max_new_tokens=32768")
    assert (status, "the model holds 32768 tokens" in err) == (2, True)


@pytest.mark.slow
def test_no_second_node_is_advised_where_one_fits(cli):
    job = ["openmath", "system=8xh100", "model.name=Qwen/Qwen3-30B-A3B", "rollout.max_new_tokens=3584"]
    change = plan(cli, *job, "loss.kl_weight=0")["change"]
    assert change and not change.keys() & {"system.ranks", "system.nodes"}
    change = plan(cli, *job)["change"]  # the reference policy does not fit on one node
    assert (change["system.ranks"], change["system.nodes"]) == (16, 2)


def test_a_folder_without_a_config_is_named(cli, tmp_path):
    status, _, err = cli("plan", f"model.name={tmp_path}")
    assert (status, "has no config.json" in err) == (2, True)
