"""Separate rollout workers, lag, and engines that span ranks."""

import os
import signal
import time

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from reasoning_grpo.models.weights import buckets
from reasoning_grpo.runs.log import read_log
from tests import comparing, miniature
from tests.miniature import read_rows
from tests.processes import DEADLINE, command, running

ONE_EACH = ["system.ranks=2", "system.rollout_ranks=1", "system.sync_bucket_mib=0.05"]
VLLM = ["system.engine=vllm", "system.engine_cpu_cache_gib=0.1"]


def finish(status, *arguments):
    # Under tensor parallelism vLLM would spend a minute compiling one mask.
    process = command(*arguments, env=os.environ | {"TORCH_COMPILE_DISABLE": "1"})
    assert process.returncode == status, process.stderr
    assert "Traceback" not in process.stderr
    return process.stdout


@pytest.mark.vllm
def test_separate_workers_repeat_a_shared_engine_at_tensor_parallelism_2(benchmark_file, tmp_path):
    shared, separate = tmp_path / "shared", tmp_path / "separate"
    parallel = ["system.engine=auto", "system.ranks=2", "system.engine_tensor_parallel=2"]
    out = finish(0, "run", benchmark_file, *parallel, f"output_dir={shared}")
    assert "Engine: vllm (chosen by system.engine=auto)" in out
    assert read_log(shared).value("generation_tensor_parallelism") == 2
    assert max(row["logprob_gap"] for row in comparing.metrics(shared)) < 1e-4
    finish(0, "run", benchmark_file, *VLLM, *ONE_EACH, f"output_dir={separate}")
    comparing.assert_equal_up_to_rounding(separate, shared)


@pytest.mark.vllm
def test_deepseek_v3_with_two_ranks_in_each_role(cli, benchmark_file, models, tmp_path):
    run, exported = tmp_path / "run", tmp_path / "model"
    layout = ["system=64x8xh100", "system.device=cpu", "system.nodes=1", "system.ranks=4", "system.rollout_ranks=2"]
    layout += ["system.engine_tensor_parallel=2", "system.checkpoint_every=9", *VLLM]
    small = miniature.shrunk(benchmark_file, models("deepseek_v3_fp8"))
    finish(1, "run", "deepseek_v3", *small, *layout, f"output_dir={run}")
    rows = comparing.metrics(run)
    assert max(row["logprob_gap"] for row in rows) < 1e-4
    assert rows[-1]["lag_gap"] > 1e-3  # so the weights did move
    on_gpus = read_log(run).value("device") != "cpu"
    assert read_log(run).value("generation_expert_parallelism") == (2 if on_gpus else 1)
    assert cli("audit", run)[0] == cli("export", run, exported)[0] == 0

    finish(0, "evaluate", "deepseek_v3", *miniature.shrunk(benchmark_file, exported), *VLLM, f"output_dir={tmp_path}/e")
    again, then = read_rows(tmp_path / "e/evals/step_000000.jsonl"), read_rows(run / "evals/step_000003.jsonl")
    assert [row["completion"] for row in again] == [row["completion"] for row in then]


@pytest.mark.vllm
def test_a_dead_worker_is_named_and_resume_under_lag_is_exact(benchmark_file, tmp_path):
    unbroken, broken = tmp_path / "unbroken", tmp_path / "broken"
    settings = [benchmark_file, *VLLM, *ONE_EACH, "rollout.max_lag=1", "system.checkpoint_every=2"]
    finish(0, "run", *settings, f"output_dir={unbroken}")
    with running("run", *settings, f"output_dir={broken}", until="Checkpoint") as (launcher, _):
        (worker,) = (one for one in psutil.Process(launcher.pid).children() if rank_of(one) == "1")
        os.kill(worker.pid, signal.SIGKILL)
        killed = time.monotonic()
        _, err = launcher.communicate(timeout=DEADLINE)
    assert time.monotonic() - killed < 60
    assert launcher.returncode == 3
    assert "Rank 1 (rollout worker 0) was killed by SIGKILL" in err
    assert "Traceback" not in err
    assert not read_log(broken).succeeded
    finish(0, "run", *settings, "resume=true", f"output_dir={broken}")
    comparing.assert_identical(broken, unbroken)


def rank_of(process):
    return process.environ().get("LOCAL_RANK")


def test_lag_is_fixed_and_recorded(quick_cli, benchmark_file, finished_run, tmp_path):
    assert quick_cli("run", benchmark_file, "rollout.max_lag=1", f"output_dir={tmp_path}")[0] == 0
    assert read_log(tmp_path).value("rollout.max_lag") == 1
    rows = comparing.metrics(tmp_path)
    for row in rows:
        step = row["step"]
        assert {one["weights_version"] for one in read_rows(tmp_path / f"rollouts/step_{step:06}.jsonl")} == {
            max(0, step - 2)
        }
        assert row["logprob_gap"] < 1e-5
        assert (row["lag_gap"] > 1e-3) == (step > 1)
    assert rows[0]["grad_norm"] == comparing.metrics(finished_run[0])[0]["grad_norm"]
    assert quick_cli("audit", tmp_path)[0] == 0


@pytest.mark.parametrize("lag", [0, 1])
@pytest.mark.parametrize(("engine", "step"), [("Deaf", 2), ("Late", 3)])
def test_the_guard_catches_a_broken_sync_before_its_answers_are_trained_on(
    quick_cli, benchmark_file, tmp_path, engine, step, lag
):
    faulty = f"system.engine=tests.rollout.faulty_engines:{engine}"
    status, _, err = quick_cli("run", benchmark_file, faulty, f"rollout.max_lag={lag}", f"output_dir={tmp_path}")
    assert (status, f"Step {step + lag}: the engine's and the trainer's log-probs differ" in err) == (3, True), err


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["system.rollout_ranks=1"], "leaves no trainer"),
        (["system.ranks=3", "system.nodes=2"], "must divide system.ranks (3)"),
        (["system.ranks=4", "system.rollout_ranks=1", "system.shard_ranks=2"], "ranks that train (3)"),
        (["system.engine=auto", "system.engine_tensor_parallel=2"], "ranks that generate (1)"),
        (["system.ranks=2", "system.engine_tensor_parallel=2"], "needs system.engine=vllm"),
        (["system.engine=auto", "system.ranks=3", "system.engine_tensor_parallel=3"], "4 attention heads"),
        (["rollout.max_lag=2"], "less than or equal to 1"),
        (["rollout.max_lag=1", "loss.importance_cap=null"], "needs loss.importance_cap"),
        (["system.engine=nowhere:Engine"], "cannot import nowhere:Engine"),
    ],
)
def test_an_impossible_layout_is_refused(quick_cli, benchmark_file, tmp_path, settings, message):
    status, _, err = quick_cli("run", benchmark_file, *settings, f"output_dir={tmp_path}")
    assert (status, message in err) == (2, True), err


@given(st.lists(st.tuples(st.integers(1, 30), st.sampled_from([torch.float32, torch.bfloat16]))), st.integers(1, 200))
def test_buckets_are_bounded_and_lose_nothing(sizes, limit):
    weights = [(str(index), torch.empty(size, dtype=dtype)) for index, (size, dtype) in enumerate(sizes)]
    made = list(buckets(weights, limit))
    assert [name for bucket in made for name, _ in bucket] == [name for name, _ in weights]
    for bucket in made:
        assert len(bucket) == 1 or sum(tensor.nbytes for _, tensor in bucket) <= limit
        assert len({tensor.dtype for _, tensor in bucket}) == 1
