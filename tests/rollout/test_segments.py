"""Whole runs with segments. tests/distributed/test_roles.py has those on vLLM."""

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from reasoning_grpo.config import load_config
from reasoning_grpo.config.rules import RULES_VERSION
from reasoning_grpo.output.checkpoints import read_manifest
from reasoning_grpo.output.folder import RunFolder
from reasoning_grpo.output.log import read_log
from reasoning_grpo.output.metrics import length_metrics
from reasoning_grpo.records import Status, samples_of
from reasoning_grpo.rollout.transformers.engine import TransformersEngine
from reasoning_grpo.rollout.utilization import EngineUtilization
from reasoning_grpo.rollout.worker import PROBE_SIZES
from reasoning_grpo.training.learner import Learner
from tests import comparing, plain
from tests.miniature import SEGMENTED
from tests.processes import command, kill_all, running
from tests.training.parity import synced


@pytest.fixture
def run(quick_cli, benchmark_file, tmp_path):
    def make(name, *settings):
        status, _, err = quick_cli("run", benchmark_file, *settings, f"output_dir={tmp_path / name}")
        assert status in (0, 1), err
        return tmp_path / name

    return make


@pytest.fixture
def requests(monkeypatch):
    """Those of each call of the engine."""
    calls, generate = [], TransformersEngine.generate
    monkeypatch.setattr(TransformersEngine, "generate", lambda self, own: calls.append(own) or generate(self, own))
    return calls


@pytest.mark.slow
def test_a_model_learns_and_every_command_confirms_the_run(quick_cli, run, requests):
    folder = run("run", *SEGMENTED, "rollout.max_lag=2")
    rows, log = comparing.metrics(folder), read_log(folder)
    assert (log.succeeded, log.value("rollout.segments"), log.value("rules_version")) == (True, 3, RULES_VERSION)
    assert {(one.temperature, one.max_new_tokens) for one in requests[-2]} == {(0, 6)}  # the evaluation, made whole
    assert [quick_cli(name, folder)[0] for name in ("check", "audit", "replay")] == [0, 0, 0]
    assert max(row["logprob_gap"] for row in rows) < 1e-5 < 1e-2 < max(row["lag_gap"] for row in rows)

    tokens = load_file(folder / "rollout_tokens/step_000005.safetensors")
    assert tokens["versions"].tolist() == [2 + place // 2 for length in tokens["lengths"] for place in range(length)]
    assert set(tokens["lengths"]) == {1, 2, 3, 4, 5, 6}
    assert rows[4]["length_median"] == np.percentile(tokens["lengths"], 50, method="inverted_cdf")

    # Answers were begun for steps that never came. They are not counted, and nothing waited for their end.
    assert sum(row["generated_tokens"] for row in rows) > sum(row["completion_length"] * 128 for row in rows)
    assert log.first("run_stop").metadata["samples_count"] == 16 * len(rows) == 16 * len([*folder.glob("rollouts/*")])


@pytest.mark.slow
def test_the_loss_weighs_each_token_by_the_log_prob_of_its_own_version(run, models, benchmark_file, job, monkeypatch):
    settings = [*SEGMENTED, "rollout.max_lag=2", "max_steps=5", "optimizer.learning_rate=0.003"]
    settings += ["eval.first_samples=9999"]
    versions, update, seen = [], Learner.update, []

    def remembering(self, step, groups, probes):
        versions.append(plain.load(models()))
        versions[-1].load_state_dict(synced(models(), job, self), strict=False)
        seen[:] = groups, update(self, step, groups, probes)
        return seen[1]

    monkeypatch.setattr(Learner, "update", remembering)
    run("run", *settings)
    groups, metrics = seen
    for sample in samples_of(groups):
        pair = sample.prompt_ids, sample.completion.token_ids
        by_version = [plain.logprobs(model, [pair], 1)[0] for model in versions[2:]]
        expected = [by_version[place // 2][place].item() for place in range(len(sample.completion.token_ids))]
        assert sample.completion.logprobs == pytest.approx(expected, abs=1e-4)
    loss = plain.loss(versions[4], groups, load_config(str(benchmark_file), settings))
    loss.backward()
    assert metrics["lag_gap"] > 0.05
    assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-5)
    norm = torch.nn.utils.get_total_norm([one.grad for one in versions[4].parameters()])
    assert metrics["grad_norm"] == pytest.approx(norm.item(), rel=1e-3)


@pytest.mark.slow
def test_the_timed_work_depends_neither_on_max_steps_nor_on_checkpoints(run):
    settings = [*SEGMENTED, "rollout.max_lag=3"]
    ending = run("ending", *settings, "max_steps=2")
    longer = run("longer", *settings, "max_steps=6", "system.checkpoint_last=true")
    generated = [[row["generated_tokens"] for row in comparing.metrics(folder)[:2]] for folder in (ending, longer)]
    assert generated[0] == generated[1]


@pytest.mark.slow
@pytest.mark.usefixtures("warm_start")
def test_a_run_that_is_killed_with_partial_rollouts_resumes_to_the_same_bits(quick_cli, run, benchmark_file, tmp_path):
    """Separate workers make a round during each update. One rank then repeats their run."""
    settings = [*SEGMENTED, "rollout.max_lag=4", "system.checkpoint_every=3", "max_steps=9", "eval.target=1"]
    settings += ["optimizer.learning_rate=0.0001"]
    apart, killed = [*settings, "system.ranks=2", "system.rollout_ranks=1"], tmp_path / "killed"
    stalling = ["system.engine=tests.rollout.faulty_engines:Stalling", f"output_dir={killed}"]
    with running("run", benchmark_file, *apart, *stalling, until="Checkpoint") as (launcher, ranks):
        kill_all(launcher, ranks)
    samples = read_manifest(RunFolder(killed).checkpoints.published()[-1]).progress.samples
    begun = {len(sample.completion.token_ids) for sample in samples if sample.status is Status.UNFINISHED}
    assert (begun, len({sample.id.step for sample in samples}), read_log(killed).first("run_stop")) == ({2, 4}, 4, None)
    for folder in (killed, tmp_path / "unbroken"):
        process = command("run", benchmark_file, *apart, "resume=true", f"output_dir={folder}")
        assert process.returncode == 1, process.stderr
    comparing.assert_identical(killed, tmp_path / "unbroken")
    comparing.assert_equal_up_to_rounding(killed, run("alone", *settings))
    assert quick_cli("replay", killed)[0] == 0


@pytest.mark.slow
@pytest.mark.usefixtures("warm_start")
def test_shared_ranks_repeat_one_rank_even_when_an_engine_has_no_work(run, benchmark_file, tmp_path):
    settings = ["selection.min_candidates=null", "selection.candidates=2", "selection.group_size=2", "max_steps=8"]
    settings += ["prompts_per_step=1", "rollout.segments=4", "rollout.max_lag=3", "data.eval_limit=2", "seed=3"]
    settings += ["verifier.reward=tests.verifier.own_rewards:length", "selection.bounds=null"]  # so that rewards differ
    process = command("run", benchmark_file, *settings, "system.ranks=3", f"output_dir={tmp_path / 'three'}")
    assert process.returncode == 1, process.stderr
    comparing.assert_equal_up_to_rounding(tmp_path / "three", run("one", *settings))
    assert max(row["grad_norm"] for row in comparing.metrics(tmp_path / "three")) > 0


@pytest.mark.slow
def test_the_large_probe_fits_the_model_and_changes_no_sample(run, requests, monkeypatch):
    settings = [*SEGMENTED, "rollout.max_lag=2", "max_steps=3", "system.checkpoint_last=true"]
    small = run("small", *settings)
    monkeypatch.setitem(PROBE_SIZES, torch.float32, PROBE_SIZES[torch.bfloat16])
    large = run("large", *settings)
    assert {(len(call[0].prompt_ids), call[0].max_new_tokens) for call in requests if len(call) == 16} == {(64, 6)}
    assert comparing.records(small) == comparing.records(large)
    torch.testing.assert_close(comparing.last_weights(small), comparing.last_weights(large), atol=0, rtol=0)


def test_the_utilization_of_two_rounds():
    utilization = EngineUtilization(engine_sequences=2)
    utilization.add_wave([[10, 2, 3], [1, 1]], [5.0, 1.0])  # 10 passes of 2 slots on each engine
    utilization.add_wave([[3], []], [2.0, 0.0])  # 3 passes of 1 slot
    assert utilization.metrics() == {
        "generated_tokens": 20,
        "slot_use": 20 / 46,
        "engine_seconds": 4,
        "straggler_seconds": 3,
    }
    assert list(length_metrics(range(200, 0, -1)).values()) == [100, 180, 198, 200]
    assert set(length_metrics([7]).values()) == {7}
