import json
import statistics
from contextlib import nullcontext

import numpy as np
import pytest

from reasoning_grpo import __version__
from reasoning_grpo.config import load_config
from reasoning_grpo.config.schema import SystemConfig
from reasoning_grpo.output.metrics import speed_metrics
from reasoning_grpo.records import Completion, Problem, Sample, SampleId
from reasoning_grpo.tools.bench.fixed_work import FixedEnvironment
from tests.miniature import read_rows
from tests.processes import command
from tests.tuning.bare import config_only, without_unused_packages

WORK = ["--random-weights", "--steps=2", "rollout.max_new_tokens=40", "prompts_per_step=3", "bench.prompt_tokens=9"]


@pytest.fixture(scope="module")
def bare_model(models, tmp_path_factory):
    return config_only(models(), tmp_path_factory.mktemp("bare"))


def new_sample(group, candidate):
    return Sample([], Completion([], [], False), id=SampleId(1, group, candidate), problem=Problem(str(group), "", ""))


def counts(folder):
    return [
        (row["generated_tokens"], row["trained_tokens"], row["training_flops"])
        for row in read_rows(folder / "metrics.jsonl")
    ]


@pytest.mark.slow
@pytest.mark.usefixtures("warm_start")
@pytest.mark.parametrize(
    "layout",
    [
        pytest.param(["system.engine=vllm", "system.engine_cpu_cache_gib=0.1"], marks=pytest.mark.vllm),
        ["system.engine=auto", "system.rollout_ranks=1"],
    ],
)
def test_any_layout_does_the_same_tokens(quick_cli, bare_model, tmp_path, layout):
    """Starting ranks is slow, so the layout without vLLM also shows that `bench` needs no package it does not use."""
    alone, spread = tmp_path / "alone", tmp_path / "spread"
    assert quick_cli("bench", "tiny", bare_model, *WORK, "system.engine=transformers", f"output_dir={alone}")[0] == 0
    settings = [bare_model, *WORK, "system.ranks=2", *layout, f"output_dir={spread}"]
    with without_unused_packages(tmp_path) if "system.engine=auto" in layout else nullcontext() as environment:
        process = command("bench", "tiny", *settings, "--json", env=environment)
    assert process.returncode == 0, process.stderr
    assert counts(spread) == counts(alone)
    result = json.loads(process.stdout)
    assert result["generated_tokens"] == statistics.fmean(row[0] for row in counts(alone)[1:])
    assert result["tokens_per_second_per_device"] == result["generated_tokens"] / result["step_seconds"] / 2
    assert all(0 < result[name] < 1 for name in ("training_mfu", "engine_idle", "trainer_idle"))
    assert result["spread"]["step_seconds"]["min"] <= result["step_seconds"] <= result["spread"]["step_seconds"]["max"]


@pytest.mark.slow
def test_it_never_passes_as_a_time_to_target(quick_cli, benchmark_file, tmp_path):
    status, out, _ = quick_cli("bench", benchmark_file, "--steps=1", "system.peak_tflops=1", f"output_dir={tmp_path}")
    assert status == 0
    for text in (
        "not a time to target",
        "weight sync",
        "of the stated peak",
        "Engines idle",
        "Peak memory per rank (GiB)",
    ):
        assert text in out
    assert not any(b"MLLOG" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert [quick_cli(name, tmp_path)[0] for name in ("check", "score", "bench")] == [2, 2, 2]
    assert "never overwritten" in quick_cli("bench", benchmark_file, f"output_dir={tmp_path}")[2]


def test_lengths_and_rewards_follow_the_keys(models):
    keys = ["division=open", "rollout.max_new_tokens=2000", "bench.median_tokens=300", "bench.min_tokens=100"]
    environment = FixedEnvironment(load_config("tiny", [*keys, "bench.spread=0.8", "bench.accuracy=0.2"]), models())
    samples = [new_sample(0, candidate) for candidate in range(4000)]
    lengths = list(map(environment.max_new_tokens, samples))
    assert (min(lengths), max(lengths)) == (100, 2000)
    assert statistics.median(lengths) == pytest.approx(300, rel=0.05)
    assert statistics.fmean(lengths) > 1.25 * 300  # the long tail
    environment.compute_rewards(samples)
    assert statistics.fmean(sample.verdict == "correct" for sample in samples) == pytest.approx(0.2, abs=0.02)
    assert all(sample.status == "graded" and sample.reward == (sample.verdict == "correct") for sample in samples)


def test_a_problem_can_be_long_for_all_its_completions(models):
    keys = ["division=open", "rollout.max_new_tokens=99999", "bench.median_tokens=300", "bench.spread=0.2"]
    environment = FixedEnvironment(load_config("tiny", [*keys, "bench.problem_spread=0.7"]), models())
    groups = [[new_sample(group, candidate) for candidate in range(8)] for group in range(500)]
    logs = np.log([list(map(environment.max_new_tokens, group)) for group in groups])
    between, within = logs.mean(1).std(), logs.var(1, ddof=1).mean() ** 0.5
    assert (np.exp(logs.mean()), between, within) == pytest.approx((300, 0.7, 0.2), rel=0.1)


@pytest.mark.slow
def test_segments_train_on_the_same_tokens_and_fill_more_slots(quick_cli, bare_model, tmp_path):
    work = ["--random-weights", "--steps=4", "system.engine=transformers", "system.engine_sequences=32"]
    work += ["rollout.max_new_tokens=32", "bench.median_tokens=4", "bench.problem_spread=1", "prompts_per_step=4"]
    work += ["bench.spread=0.5", "bench.accuracy=0.5"]
    results = []
    for segments in (1, 8):
        schedule = [f"rollout.segments={segments}", f"rollout.max_lag={segments - 1}"]
        quick_cli("bench", "tiny", bare_model, *work, *schedule, f"output_dir={tmp_path / str(segments)}")
        results.append(json.loads((tmp_path / str(segments) / "bench.json").read_text()))
    whole, segmented = results
    assert [whole[name] for name in ("trained_tokens", "length_p90")] == [
        segmented[name] for name in ("trained_tokens", "length_p90")
    ]
    assert whole["slot_use"] < 0.4 < 0.6 < segmented["slot_use"]


def test_the_speed_metrics_by_hand():
    step = {"step_seconds": 12, "evaluation_seconds": 2, "training_seconds": 4, "generation_seconds": 8}
    step |= {"engine_seconds": 7, "generated_tokens": 800, "trained_tokens": 600}
    step |= {"training_flops": 24e12, "matmul_tflops": 5}
    assert speed_metrics(step, SystemConfig(ranks=4, rollout_ranks=1, peak_tflops=10)) == pytest.approx(
        {
            "tokens_per_second_per_device": 20,
            "generation_tokens_per_second_per_device": 100,
            "training_tokens_per_second_per_device": 50,
            "training_mfu": 0.4,
            "training_mfu_of_peak": 0.2,
            "engine_idle": 0.3,
            "trainer_idle": 0.6,
        }
    )


@pytest.mark.parametrize(
    ("setting", "status", "message"),
    [
        ("bench.min_tokens=99", 2, "is above rollout.max_new_tokens"),
        ("system.engine=tests.rollout.faulty_engines:Impatient", 3, "ends with no stop token"),
    ],
)
def test_work_that_is_not_as_asked_is_refused(quick_cli, benchmark_file, tmp_path, setting, status, message):
    ended, _, err = quick_cli("bench", benchmark_file, setting, f"output_dir={tmp_path}")
    assert (ended, message in err) == (status, True), err


def test_version(cli):
    assert cli("--version")[:2] == cli("run", "--version")[:2] == (0, f"reasoning-grpo {__version__}\n")
