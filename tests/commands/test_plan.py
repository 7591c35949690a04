import json
import subprocess
import sys

import pytest

from reasoning_grpo.config import load_config
from reasoning_grpo.config.loading import shipped
from reasoning_grpo.config.schema import KEYS
from reasoning_grpo.config.yaml_values import read_yaml_values
from reasoning_grpo.training.trainer import Trainer
from tests.processes import DEADLINE, ROOT


def plan(cli, *arguments):
    status, out, err = cli("plan", "--json", *arguments)
    assert status in (0, 1), err
    result = json.loads(out)
    assert result["fits"] == (status == 0)
    return result


@pytest.mark.parametrize("system", shipped("systems"))
def test_a_system_file_is_free_and_combines_with_any_benchmark(cli, system):
    assert {KEYS[key].kind for key in read_yaml_values(shipped("systems")[system])} == {"free"}
    for benchmark in shipped("benchmarks"):
        assert load_config(benchmark, [f"system={system}"]).division == "closed"
        fits = plan(cli, benchmark, f"system={system}")["fits"]
        assert system == "cpu" or fits == (benchmark != "deepseek_v3" or system == "64x8xh100")


def test_deepseek_v3_fits_512_gpus(cli):
    result = plan(cli, "deepseek_v3", "system=64x8xh100")
    assert result["fits"]
    assert (round(result["parameters"] / 1e9), result["engine_ranks"], result["expert_ranks"]) == (671, 32, 128)
    assert 1 < result["gib"]["generating"]["weights being reloaded"] < 4  # its own experts, and not all 21 GiB
    own_experts, dense = 58 * 8 * 3 * 2048 * 7168 * 2, (result["parameters"] - 58 * 256 * 3 * 2048 * 7168) * 2
    assert result["sync_gb"]["most_received"] == pytest.approx((own_experts + dense) / 1e9)
    assert max(result["sync_gb"].values()) < 100
    out = cli("plan", "deepseek_v3", "system=64x8xh100", "--network-gb=10")[1]
    assert "4 × 32 (engines × ranks), on ranks of their own, with expert parallelism" in out
    assert f"weight sync {max(result['sync_gb'].values()) / 10:.3g}" in out
    assert "estimates, not measurements" in out


def test_without_expert_parallelism_it_does_not(cli):
    assert plan(cli, "deepseek_v3", "system=64x8xh100", "system.expert_ranks=1")["change"] == {
        "system.expert_ranks": None
    }
    status, _, err = cli("plan", "deepseek_v3", "system=64x8xh100", "system.expert_ranks=3")
    assert (status, "does not divide the model's 256 experts" in err) == (2, True)


def test_the_rehearsal_agrees_with_the_plan_and_with_arithmetic():
    program = [sys.executable, ROOT / "scripts/rehearse.py", "--layers=5"]
    result = json.loads(subprocess.check_output(program, timeout=DEADLINE).splitlines()[-1])
    assert result["peak_gib"] == pytest.approx(result["plan_gib"], rel=0.15)
    # Two layers have experts. Each micro-batch has the reference's pass, the policy's, its recomputation and the
    # backward pass; the guard makes one more. In each, 8 copies of every token go out and come back.
    exchanges = 2 * 2 * (2 * 4 + 1)
    sent = exchanges * 4096 * 8 * 7168 * 2 * 127 / 128
    assert result["collectives"]["all-to-all over 128"] == {"bytes": pytest.approx(sent, rel=1e-3), "calls": exchanges}


@pytest.mark.parametrize("memory", [40, 16])
def test_the_advice_makes_it_fit(cli, memory):
    small = ["gsm8k", f"system.device_memory_gib={memory}"]
    result = plan(cli, *small)
    assert not result["fits"]
    assert "It would with: system." in cli("plan", *small)[1]
    assert plan(cli, *small, *(f"{key}={json.dumps(value)}" for key, value in result["change"].items()))["fits"]


@pytest.mark.parametrize("lag", ["rollout.max_lag=0", "rollout.max_lag=1"])
def test_the_state_is_that_of_a_real_trainer(cli, benchmark_file, models, job, lag):
    parts = plan(cli, benchmark_file, lag)["gib"]["training"]
    estimate = (parts["weights and Adam's state"] + parts.get("earlier weights", 0)) * 2**30
    state = Trainer(load_config(str(benchmark_file), [lag]), models(), job).state()
    assert estimate == sum(tensor.nbytes for tensor in state.values() if tensor.ndim)


def test_a_folder_without_a_config_is_named(cli, tmp_path):
    status, _, err = cli("plan", f"model.name={tmp_path}")
    assert (status, "has no config.json" in err) == (2, True)
