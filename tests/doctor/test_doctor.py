import json
import shutil
import time

import pytest
import torch

from reasoning_grpo.config import changed, load_config
from reasoning_grpo.tools.doctor import host_checks
from reasoning_grpo.tools.doctor.checks import CHECKS
from reasoning_grpo.tools.doctor.miniature import miniature_config
from tests.miniature import SEGMENTED
from tests.processes import ROOT, command
from tests.training.parity import VARIANTS
from tests.tuning.bare import config_only, without_unused_packages

FAULTY = "system.engine=tests.rollout.faulty_engines"


def not_ok(out):
    report = json.loads(out.splitlines()[-1])  # a rank in this process prints to the same stream
    assert len(report["checks"]) == 8 + len(CHECKS)
    rows = {row["name"]: row for row in report["checks"] if row["status"] != "ok"}
    assert all(row["fix"] for row in rows.values())
    assert report["ready"] == all(row["status"] == "warning" for row in rows.values())
    return rows


@pytest.mark.vllm
@pytest.mark.usefixtures("warm_start")
def test_real_vllm_on_two_ranks(tmp_path):
    process = command("doctor", "tiny", "system.ranks=2", "system.engine=vllm", cwd=tmp_path)
    assert process.returncode == 0, process.stdout + process.stderr
    for text in ("bus bandwidth", "vllm: its log-probs", "After two sleeps", "bit for bit", "Ready for tiny"):
        assert text in process.stdout
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen2", "mistral", "mixtral", "qwen3_moe", "deepseek_v3_fp8"])
def test_every_architecture_has_a_miniature(quick_cli, benchmark_file, models, kind):
    status, out, _ = quick_cli(
        "doctor", benchmark_file, f"model.name={models(kind)}", *SEGMENTED, "rollout.max_lag=3", "--json"
    )
    assert (status, not_ok(out)) == (0, {})


@pytest.fixture
def failing(quick_cli, benchmark_file, monkeypatch):
    """Run the checks of one protocol and of the job, and return the names of those that fail."""

    def run(of, *settings):
        kept = {name: check for name, check in CHECKS.items() if check.subject in (of, "job")}
        for module in ("commands.doctor", "tools.doctor.rank_checks"):
            monkeypatch.setattr(f"reasoning_grpo.{module}.CHECKS", kept)
        status, out, _ = quick_cli("doctor", benchmark_file, *settings, "--json")
        rows = {row["name"] for row in json.loads(out.splitlines()[-1])["checks"] if row["status"] == "failed"}
        assert status == bool(rows)
        return rows

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "rows"),
    [
        ("Late", {"weight sync"}),
        ("Deaf", {"new weights", "weight sync"}),
        ("Cold", {"engine", "sampling", "stop tokens", "greedy", "weight sync"}),
        ("Truncating", {"sampling"}),
        ("SeededByPlace", {"seeds"}),
        ("OneStop", {"stop tokens", "weight sync"}),  # a real step refuses a completion that passes a stop token
        ("NeverGreedy", {"greedy"}),
        ("SkippingReplies", {"episodes"}),
        ("Forgetful", {"sleep and wake", "weight sync"}),
    ],
)
def test_a_broken_engine_fails_its_rows_only(failing, engine, rows):
    assert failing("engine", f"{FAULTY}:{engine}") == rows


@pytest.mark.slow
def test_an_engine_that_ignores_seeds_fails_its_rows_only(failing):
    assert failing("engine", "system.engine=tests.replay.forgeries:OneSeed") == {"seeds", "sampling", "stop tokens"}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_sound_trainer_fails_no_row(failing, dtype, job, monkeypatch):
    monkeypatch.setitem(vars(job), "dtype", dtype)
    assert failing("trainer", "system.trainer=examples.plain_trainer:PlainTrainer") == set()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trainer", "rows"),
    [
        ("AveragingMicroBatches", {"gradients"}),
        ("NotClipping", {"clipping"}),
        ("LateWeights", {"weights"}),
        ("Cold", {"scores"}),
        ("IgnoringOldLogprobs", {"ratio and kl"}),
        ("WithoutDecay", {"optimizer"}),
        ("LosingAdam", {"checkpoint"}),
    ],
)
def test_a_broken_trainer_fails_its_rows_only(failing, trainer, rows, job, monkeypatch):
    monkeypatch.setitem(vars(job), "dtype", torch.bfloat16)  # whose limits are the loosest
    assert failing("trainer", f"system.trainer=tests.training.faulty_trainers:{trainer}") == rows


@pytest.mark.slow
def test_a_hang_does_not_end_the_rest_which_need_no_weights_and_no_unused_package(benchmark_file, models, tmp_path):
    settings = [config_only(models(), tmp_path), f"{FAULTY}:Stuck", "--seconds=15", "--json"]
    with without_unused_packages(tmp_path) as environment:
        process = command("doctor", benchmark_file, *settings, env=environment)
    rows = not_ok(process.stdout)
    assert (process.returncode, list(rows)) == (1, ["sleep and wake"])
    assert "did not finish in 15 s" in rows["sleep and wake"]["detail"]
    assert "faulty_engines.py" in process.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trainer", "variant", "dtype", "rows"),
    [
        ("fsdp", "gspo", torch.bfloat16, set()),
        ("fsdp", "custom", torch.float32, set()),
        ("tests.training.faulty_trainers:IgnoringTheObjective", "gspo", torch.bfloat16, {"loss variants"}),
    ],
)
def test_a_trainer_must_compute_the_variants_of_the_config(
    failing, models, job, monkeypatch, trainer, variant, dtype, rows
):
    monkeypatch.setitem(vars(job), "dtype", dtype)
    settings = [*VARIANTS[variant], f"system.trainer={trainer}"]
    if dtype == torch.float32:
        settings += [f"model.name={models('mixtral')}", "optimizer.freeze_routers=true"]
    assert failing("trainer", *settings) == rows


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trainer", "environment", "rows"),
    [
        ("examples.plain_trainer:PlainTrainer", "guess", set()),
        ("tests.doctor.trainers:TurnByTurn", "guess", {"episode gradients"}),
        ("tests.doctor.trainers:TurnByTurn", "null", set()),
    ],
)
def test_a_trainer_must_take_an_episode_as_one_completion(failing, trainer, environment, rows):
    settings = [f"system.trainer={trainer}", f"environment.name={environment}", "loss.objective=gspo"]
    assert failing("trainer", *settings) == rows


@pytest.mark.slow
def test_the_fsdp_trainer_is_held_to_the_same_checks(failing):
    assert failing("trainer", "system.trainer=tests.doctor.trainers:FaultyFsdp") == {"gradients", "checkpoint"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trainer", "rows"), [("SoundShards", set()), ("ReversedShards", {"weights"}), ("StaleShards", {"weights"})]
)
def test_a_trainers_shards_must_be_its_weights(failing, models, trainer, rows):
    settings = [f"system.trainer=tests.doctor.trainers:{trainer}", f"model.name={models('qwen3_moe')}"]
    assert failing("trainer", *settings) == rows


def test_a_custom_trainer_gets_only_the_expert_parallelism_that_the_keys_ask_for():
    def expert_ranks(*settings):
        config = changed(
            load_config("deepseek_v3", ["system=64x8xh100"]), {"system.expert_ranks": None} | dict(settings)
        )
        return miniature_config(config, ROOT / "configs/models/deepseek-ai/DeepSeek-V3-Base", 60).system.expert_ranks

    custom = ("system.trainer", "a:B")
    assert expert_ranks() > 1
    assert expert_ranks(custom) is None
    assert expert_ranks(custom, ("system.expert_ranks", 4)) == 4


@pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a host without an accelerator")
def test_a_missing_device(cli):
    status, out, _ = cli("doctor", "gsm8k", "system=1xh100", "--json")
    rows = not_ok(out)
    assert (status, rows["devices"]["status"], rows["engine"]["status"]) == (1, "failed", "skipped")
    assert "memory" not in rows


def test_each_lack_of_the_host_is_a_row(monkeypatch, models):
    config = load_config("tiny", ["division=open", f"model.name={models()}", "system=cpu", "system.compile=true"])
    checks = host_checks.HostChecks(config, ROOT / "configs/models/deepseek-ai/DeepSeek-V3-Base")
    monkeypatch.setattr(shutil, "disk_usage", lambda path, usage=shutil.disk_usage: usage(path)._replace(free=0))
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(host_checks.host, "require_packages", lambda system: 1 / 0)
    failed = {finding.rule: finding.message for finding in checks.findings(60) if finding.is_failure}
    assert list(failed) == ["packages", "compiler", "memory", "shared memory", "disk"]
    assert "ZeroDivisionError" in failed["packages"]
    custom = changed(config, {"system.trainer": "a:B"})  # whose sharding is not known
    assert host_checks.HostChecks(custom, checks._model_folder).memory().status == "warning"
    assert "did not finish" in host_checks._guarded(lambda: time.sleep(5), 0.01).message


@pytest.mark.slow
def test_an_unknown_model_is_not_downloaded(quick_cli, benchmark_file):
    status, out, _ = quick_cli("doctor", benchmark_file, "model.name=nobody/nothing", "--json")
    assert (status, not_ok(out)["memory"]["status"]) == (0, "warning")
