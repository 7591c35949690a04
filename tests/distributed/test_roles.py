"""Separate rollout workers, lag, and engines that span ranks."""

import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from reasoning_grpo.config import load_config
from reasoning_grpo.models.weights import buckets
from reasoning_grpo.output.folder import RunFolder
from reasoning_grpo.output.log import read_log
from tests import comparing, miniature
from tests.miniature import read_rows
from tests.processes import DEADLINE, command, nodes, rank_process
from tests.refusals import refused

ONE_EACH = ["system.ranks=2", "system.rollout_ranks=1", "system.sync_bucket_mib=0.05"]
VLLM = ["system.engine=vllm", "system.engine_cpu_cache_gib=0.1"]


def finish(status, *arguments):
    process = command(*arguments)
    assert process.returncode == status, process.stderr
    assert "Traceback" not in process.stderr
    return process.stdout


@pytest.mark.usefixtures("warm_start")
@pytest.mark.vllm
def test_separate_workers_repeat_the_segments_of_a_shared_engine_of_two_ranks(quick_cli, benchmark_file, tmp_path):
    shared, separate = tmp_path / "shared", tmp_path / "separate"
    run = ["run", benchmark_file, *miniature.SEGMENTED, "rollout.max_lag=3"]
    parallel = ["system.engine=auto", "system.ranks=2", "system.engine_tensor_parallel=2"]
    out = finish(0, *run, *parallel, f"output_dir={shared}")
    assert "Engine: vllm (chosen by system.engine=auto)" in out
    assert read_log(shared).value("generation_tensor_parallelism") == 2
    assert max(row["logprob_gap"] for row in comparing.metrics(shared)) < 1e-4
    finish(1, *run, *VLLM, *ONE_EACH, "max_steps=6", f"output_dir={separate}")  # past the filling of the pipeline
    comparing.assert_equal_up_to_rounding(separate, shared, steps=6)
    assert quick_cli("replay", shared, "system.ranks=1")[0] == 0


@pytest.mark.usefixtures("warm_start")
@pytest.mark.vllm
def test_stacked_experts_are_divided_within_a_tensor_parallel_engine(models, tmp_path):
    """The guard and the read-back judge each sync. The next test has whole experts on each rank."""
    work = ["bench", "deepscaler", f"model.name={models('qwen3_moe')}", "--steps=1", "rollout.max_new_tokens=8"]
    work += ["prompts_per_step=2", "optimizer.mini_batches=2", "optimizer.learning_rate=0.1", "bench.prompt_tokens=8"]
    out = finish(0, *work, *VLLM, "system.ranks=2", "system.engine_tensor_parallel=2", f"output_dir={tmp_path}")
    assert "cannot be read back" not in out
    assert max(row["logprob_gap"] for row in comparing.metrics(tmp_path)) < 1e-4


@pytest.mark.usefixtures("warm_start")
@pytest.mark.vllm
def test_deepseek_v3_over_two_nodes_is_killed_and_resumes_to_the_same_bits(
    cli, quick_cli, benchmark_file, models, tmp_path
):
    """Four trainers, two by two, and an engine of two ranks with whole experts, in segments and from FP8 files."""
    unbroken, resumed, exported = tmp_path / "unbroken", tmp_path / "resumed", tmp_path / "model"
    layout = ["system=64x8xh100", "system.device=cpu", "system.nodes=2", "system.ranks=6", "system.rollout_ranks=2"]
    layout += ["system.expert_ranks=2", "system.engine_tensor_parallel=2", "system.keep_gathered=false", *VLLM]
    recipe = miniature.shrunk(benchmark_file, models("deepseek_v3_fp8"))
    run = ["run", "deepseek_v3", *(key for key in recipe if key != "max_steps=3"), *layout]
    run += ["system.checkpoint_every=1", "system.checkpoints_kept=999", "rollout.segments=2"]

    # One launch serves twice: it is killed, and its first three steps are the unbroken run.
    with nodes(2, *run, "max_steps=999", f"output_dir={unbroken}") as (first, second):
        assert any(line.rstrip().endswith("step_000003") for line in first.stdout), first.stderr.read()
        rank_process(second, 2).kill()
        _, err = finish_all([3, 3], [first, second])[1]
    assert "Rank 5 (rollout worker 1) was killed by SIGKILL" in err
    rows, log = comparing.metrics(unbroken)[:3], read_log(unbroken)
    assert not log.succeeded
    assert max(row["logprob_gap"] for row in rows) < 1e-4
    assert rows[-1]["lag_gap"] > 1e-3  # so the weights did move
    assert all(1 <= row["expert_imbalance"] <= 2 for row in rows)
    assert [log.value(f"{kind}_parallelism") for kind in ("expert", "generation_expert", "data")] == [2, 2, 4]

    shutil.copytree(unbroken, resumed)
    for folder, step in ((unbroken, 3), (resumed, 1)):
        for checkpoint in RunFolder(folder).checkpoints.published()[step:]:
            shutil.rmtree(checkpoint)
    with nodes(2, *run, "max_steps=3", "resume=true", f"output_dir={resumed}") as launchers:
        finish_all([1, 1], launchers)
    assert read_log(resumed).value("resumed_from_step") == 1
    for ours, theirs in zip(comparing.metrics(resumed), rows, strict=True):
        assert theirs.items() <= ours.items()  # the last step also has an evaluation
    assert comparing.records(resumed).items() - comparing.records(unbroken).items() == {
        (Path("evals/step_000003.jsonl"), (resumed / "evals/step_000003.jsonl").read_text())
    }
    torch.testing.assert_close(comparing.last_weights(resumed), comparing.last_weights(unbroken), atol=0, rtol=0)
    status, out, _ = quick_cli("replay", resumed)
    assert status == 0, out

    assert cli("audit", resumed)[0] == cli("export", resumed, exported)[0] == 0
    finish(0, "evaluate", "deepseek_v3", *miniature.shrunk(benchmark_file, exported), *VLLM, f"output_dir={tmp_path}/e")
    again, then = read_rows(tmp_path / "e/evals/step_000000.jsonl"), read_rows(resumed / "evals/step_000003.jsonl")
    assert [row["completion"] for row in again] == [row["completion"] for row in then]


def finish_all(statuses, launchers):
    outputs = [launcher.communicate(timeout=DEADLINE) for launcher in launchers]
    assert [launcher.returncode for launcher in launchers] == statuses, outputs
    return outputs


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize("lag", [0, 1, 5])
@pytest.mark.parametrize(("engine", "step"), [("Deaf", 2), ("Late", 3)])
def test_the_guard_catches_an_engine_that_takes_the_weights_and_does_not_use_them(
    quick_cli, benchmark_file, tmp_path, engine, step, lag
):
    faulty = f"system.engine=tests.rollout.faulty_engines:Quietly{engine}"
    status, _, err = quick_cli("run", benchmark_file, faulty, f"rollout.max_lag={lag}", f"output_dir={tmp_path}")
    assert (status, f"Step {step}: the engine's and the trainer's log-probs differ" in err) == (3, True), err


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        (["system.rollout_ranks=1"], "system.rollout_ranks"),
        (["system.ranks=3", "system.nodes=2"], "system.nodes"),
        (["system.ranks=4", "system.rollout_ranks=1", "system.shard_ranks=2"], "system.shard_ranks"),
        (["system.engine=auto", "system.engine_tensor_parallel=2"], "system.engine_tensor_parallel"),
        (["system.ranks=2", "system.engine_tensor_parallel=2"], "system.engine_tensor_parallel"),
        (["system.ranks=4", "system.expert_ranks=3"], "system.expert_ranks"),
        (["rollout.max_lag=16"], "rollout.max_lag"),
        (["rollout.max_lag=2", "rollout.segments=4"], "rollout.segments"),
        (["rollout.max_lag=1", "rollout.segments=2"], "selection.min_candidates"),
        (["rollout.max_lag=1", "loss.importance_cap=null"], "rollout.max_lag"),
    ],
)
def test_an_impossible_layout_is_refused(benchmark_file, settings, key):
    with refused(key):
        load_config(str(benchmark_file), settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["system.engine=auto", "system.ranks=3", "system.engine_tensor_parallel=3"], "4 attention heads"),
        (["system.engine=nowhere:Engine"], "nowhere:Engine"),
    ],
)
def test_an_engine_that_cannot_start_is_refused(quick_cli, benchmark_file, tmp_path, settings, message):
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
