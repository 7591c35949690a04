"""Whole runs through the command line, with real ranks."""

import json

import pytest

from reasoning_grpo.config import load_config
from reasoning_grpo.config.definitions import shipped
from reasoning_grpo.launch import inputs as launching
from reasoning_grpo.output.log import read_log
from tests import miniature
from tests.conftest import ranks_in_this_process
from tests.miniature import read_rows
from tests.processes import ROOT, command
from tests.tampering import failed_rules

PHASES = ["generation", "verification", "selection", "training", "weight_sync", "evaluation"]


def test_a_model_learns_and_the_run_stops_at_the_target(finished_run):
    folder, process = finished_run
    assert process.returncode == 0, process.stderr
    for text in ("Engine: transformers", "step   1/40  reward", "Result: reached", "Check: PASSED", str(folder)):
        assert text in process.stdout
    metrics, log = read_rows(folder / "metrics.jsonl"), read_log(folder)
    accuracies = [event.value for event in log.all("eval_accuracy")]
    assert max(accuracies[:-1]) < 0.9 <= accuracies[-1]
    assert accuracies[0] < 0.5
    assert max(row["logprob_gap"] for row in metrics) < 1e-4
    assert log.first("run_stop").metadata["samples_count"] == len(metrics) * 4 * 4
    assert "Reached the target in" in (folder / "report.html").read_text()
    assert (log.value("cache_clear"), log.value("generation_backend")) == (False, "transformers")


def test_the_records_give_the_logged_figures(finished_run):
    folder, _ = finished_run
    for row in read_rows(folder / "metrics.jsonl"):
        groups = read_rows(folder / "rollouts" / f"step_{row['step']:06}.jsonl")
        rewards = [reward for group in groups for reward in group["rewards"]]
        assert row["reward"] == sum(rewards) / len(rewards)
        assert row["groups_kept"] == sum(bool(group["chosen"]) for group in groups) == 4 - row["groups_dropped"]
        assert row["groups_rescued"] == sum(group["rescued"] for group in groups)
        assert row["loss_tokens"] == sum(group["lengths"][index] for group in groups for index in group["chosen"])
        assert {group["weights_version"] for group in groups} == {row["step"] - 1}
        assert 0 < sum(row[f"{phase}_seconds"] for phase in PHASES) <= row["step_seconds"]
        if "eval_accuracy" in row:
            answers = read_rows(folder / "evals" / f"step_{row['step']:06}.jsonl")
            assert row["eval_accuracy"] == sum(answer["correct"] for answer in answers) / 13
            assert {answer["weights_version"] for answer in answers} == {row["step"]}


def test_only_the_chosen_step_is_traced(finished_run):
    (trace,) = (finished_run[0] / "traces").iterdir()
    assert trace.name == "step_000002.json"
    assert '"weight_sync"' in trace.read_text()


@pytest.mark.slow
@pytest.mark.usefixtures("warm_start")
def test_the_saved_config_repeats_the_run_on_two_ranks(finished_run, tmp_path):
    first, _ = finished_run
    process = command("run", first / "config.yaml", "system.ranks=2", "max_steps=3", "eval.target=1", cwd=tmp_path)
    assert process.returncode == 1, process.stderr
    (second,) = (tmp_path / "results").iterdir()
    for ours, theirs in zip(read_rows(second / "metrics.jsonl"), read_rows(first / "metrics.jsonl")[:3], strict=True):
        for name in ("reward", "loss", "grad_norm", "loss_tokens"):
            assert ours[name] == pytest.approx(theirs[name], rel=1e-3, abs=1e-6)
    answers = read_rows(second / "evals" / "step_000003.jsonl")
    assert len(answers) == len({answer["id"] for answer in answers}) == 13
    assert read_log(second).first("run_stop").metadata["status"] == "aborted"


ON_VLLM = {"gsm8k_small": "qwen2", "deepscaler": "qwen2_untied", "qwen3_30b": "qwen3_moe_8"}
NGRAM = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1, "prompt_lookup_max": 2}


@pytest.mark.vllm
@pytest.mark.parametrize("benchmark", ON_VLLM)
@pytest.mark.usefixtures("warm_start")
def test_a_published_recipe_runs_on_vllm_in_bfloat16(
    cli, job, models, benchmark_file, tmp_path, monkeypatch, benchmark
):
    if benchmark == "deepscaler":  # once, vLLM compiles its sampler as it does for a user
        monkeypatch.delenv("TORCH_COMPILE_DISABLE", raising=False)
    small = miniature.shrunk(benchmark_file, models(ON_VLLM[benchmark]))
    small += ["verifier.reward=tests.verifier.own_rewards:like_a_coin"]  # a right answer would be too rare
    small += ["system.engine=vllm", "system.precision=bfloat16", "data.question_column=null"]
    if benchmark == "gsm8k_small":
        small += [f"system.engine_options.speculative_config={json.dumps(NGRAM)}"]
    process = command("run", benchmark, *small, f"output_dir={tmp_path}", cwd=ROOT)
    assert process.returncode == 1, process.stderr
    speculation = read_log(tmp_path).value("system.engine_options").get("speculative_config")
    assert speculation == (NGRAM if benchmark == "gsm8k_small" else None)
    assert min(row["grad_norm"] for row in read_rows(tmp_path / "metrics.jsonl")) > 0
    assert failed_rules(cli("check", "--json", tmp_path)[1]) == {"missed"}
    with ranks_in_this_process(job):
        status, out, _ = cli("replay", tmp_path)
    assert status == 0, out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("benchmark", "kind"),
    [("tiny", "llama"), ("gsm8k", "qwen2"), ("openmath", "qwen2"), ("deepseek_v3", "deepseek_v3_fp8")],
)
def test_every_shipped_benchmark_makes_a_step(quick_cli, models, benchmark_file, tmp_path, benchmark, kind):
    assert set(shipped("benchmarks")) == {"tiny", "puzzle", "guess", "gsm8k", "openmath", "deepseek_v3", *ON_VLLM}
    small = miniature.shrunk(benchmark_file, models(kind), "prompts_per_step=24")  # enough for some right answers
    status, _, err = quick_cli("run", benchmark, *small, "system.engine=transformers", f"output_dir={tmp_path}")
    assert status == 1, err
    rows = read_rows(tmp_path / "metrics.jsonl")
    assert max(row["grad_norm"] for row in rows) > 0
    assert max(row["logprob_gap"] for row in rows) < 1e-4
    assert quick_cli("audit", tmp_path)[0] == 0
    provisional = "[provisional]" in quick_cli("check", tmp_path)[1]
    assert provisional == (benchmark != "tiny")


@pytest.mark.slow
@pytest.mark.usefixtures("warm_start")
def test_a_guard_stops_the_run_with_one_message(benchmark_file, tmp_path):
    process = command("run", benchmark_file, "rollout.max_logprob_gap=1e-12", f"output_dir={tmp_path}")
    assert process.returncode == 3
    assert process.stderr.count("not running the trainer's model") == 1
    assert "Traceback" not in process.stderr
    assert read_log(tmp_path).first("run_stop").metadata["status"] == "aborted"


def test_an_existing_folder_is_never_overwritten(cli, benchmark_file, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    status, _, err = cli("run", benchmark_file, f"output_dir={tmp_path}")
    assert (status, "never overwritten" in err) == (2, True)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("sead=1", "Did you mean seed"),
        ("data.train=no.jsonl", "is not a file"),
        ("system.engine=vllm", "not installed"),
        ("system.trackers=wandb", "wandb is not installed"),
        ("system.trackers=tensorbord", "Did you mean tensorboard"),
    ],
)
def test_bad_input_leaves_nothing_behind(cli, tmp_path, monkeypatch, hide_packages, override, message):
    monkeypatch.chdir(tmp_path)
    hide_packages("vllm", "wandb")
    status, _, err = cli("run", override)
    assert (status, message in err) == (2, True)
    assert list(tmp_path.iterdir()) == []


def test_unseeded_runs_get_different_seeds():
    assert len({launching.resolved(load_config("tiny")).seed for _ in range(3)}) == 3


def test_a_log_that_cannot_be_written_is_an_error(tmp_path):
    from reasoning_grpo.output.mllog import EventLog

    with pytest.raises(IsADirectoryError):
        EventLog(tmp_path).point("seed", 1)
