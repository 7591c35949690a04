"""The loss's variants, custom objectives and trainer options, from the config to the replay."""

import shutil
from dataclasses import replace

import pytest
import torch

from reasoning_grpo.config import load_config
from reasoning_grpo.config.secrets import secret_texts
from reasoning_grpo.models.weights import checkpoint_tensors
from reasoning_grpo.output.log import read_log
from reasoning_grpo.training.checked import checked_trainer_class
from tests import comparing, plain
from tests.refusals import refused
from tests.tampering import declare, failed_rules, rewrite_steps
from tests.training.faulty_trainers import NotingOptions
from tests.training.parity import VARIANTS, assert_dither_follows_the_element, assert_same_variant, make_learner

PLAIN, FAULTY = "system.trainer=examples.plain_trainer:PlainTrainer", "system.trainer=tests.training.faulty_trainers"
SOFT_GATE = "loss.objective=examples.soft_gate:objective"
UNDECLARED = f"{FAULTY}:OwnLoss"  # it replaces `forward_backward`, and lists no keys


@pytest.mark.parametrize("setting", ["system.micro_batch_tokens=1", "system.micro_batch_tokens=9999", PLAIN])
@pytest.mark.parametrize(("variant", "kind"), [("gspo", "qwen3_moe"), ("cispo", "llama"), ("custom", "mixtral")])
def test_a_variant_makes_the_plain_updates(models, job, variant, kind, setting):
    metrics = assert_same_variant(models(kind), job, variant, setting)
    if variant == "custom":
        assert (metrics["skipped_samples"], metrics["kl_cap_fraction"]) == (0, 0)  # no token has drifted at first
    else:
        assert 0 < metrics["importance_mask_fraction"] < 1
        assert metrics["clip_fraction"] > 0
    assert metrics.get("truncation_mask_fraction") == (1 / 14 if variant == "cispo" else None)


def test_a_step_of_only_truncated_completions_makes_no_update(models, job):
    settings = ["loss.mask_truncated=true", "rollout.max_new_tokens=2", "rollout.max_logprob_gap=100"]
    _, learner = make_learner(models(), job, *settings, "loss.aggregation=sequence_mean", "optimizer.weight_decay=1")
    group = plain.group(0, [1], [([5, 6], [-3.0, -3.0]), ([7, 8], [-3.0, -3.0])], [1.0, -1.0])
    for sample in group.samples:
        sample.completion = replace(sample.completion, finished=False)
    metrics = learner.update(1, [group])
    assert [metrics[name] for name in ("truncation_mask_fraction", "loss_tokens", "grad_norm")] == [1, 0, 0]
    torch.testing.assert_close(
        dict(learner.trainer.weights()), checkpoint_tensors(plain.load(models())), atol=0, rtol=0
    )


def test_a_frozen_router_is_not_dithered(models, job):
    assert_dither_follows_the_element(models("mixtral"), job, "optimizer.freeze_routers=true")


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        (["loss.objective=grpo"], "loss.objective"),
        (["loss.importance_mask=token"], "loss.importance_bounds"),
        (["loss.importance_bounds=[0.5,5]"], "loss.importance_bounds"),
        (["loss.importance_mask=token", "loss.importance_bounds=[5,0.5]"], "loss.importance_bounds"),
        (["loss.objective=nowhere:loss"], "loss.objective"),
        (["loss.objective=tests.training.objectives:too_few_arguments"], "loss.objective"),
        (["loss.objective=tests.training.objectives:averaged"], "loss.objective"),
        (["loss.objective=tests.training.objectives:detached"], "loss.objective"),
        ([UNDECLARED, "loss.objective=gspo"], "loss.objective"),
        ([UNDECLARED, "loss.aggregation=constant"], "loss.aggregation"),
        ([UNDECLARED, "loss.importance_mask=token", "loss.importance_bounds=[0,2]"], "loss.importance_mask"),
        ([UNDECLARED, "loss.kl_cap=10", "loss.kl_weight=0.1"], "loss.kl_cap"),
        ([UNDECLARED, "loss.kl_gradient=exact", "loss.kl_weight=0.1"], "loss.kl_gradient"),
        ([UNDECLARED, "optimizer.freeze_routers=true"], "optimizer.freeze_routers"),
    ],
)
def test_what_could_not_work_is_refused(settings, key):
    with refused(key):
        checked_trainer_class(load_config("tiny", ["division=open", *settings]), has_experts=True)


def test_a_trainer_need_not_declare_a_key_that_it_cannot_overlook():
    harmless = ["loss.mask_truncated=true", "loss.kl_cap=10", "optimizer.freeze_routers=true"]
    config = load_config("tiny", ["division=open", UNDECLARED, *harmless])
    assert checked_trainer_class(config, has_experts=False).__name__ == "OwnLoss"


def test_a_mask_corrects_for_lag_in_the_place_of_the_cap():
    settings = ["division=open", "rollout.max_lag=1", "loss.importance_cap=null", *VARIANTS["gspo"]]
    assert load_config("tiny", settings).rollout.max_lag == 1


def test_a_trainer_that_might_ignore_a_key_is_stopped_before_the_clock(quick_cli, benchmark_file, tmp_path):
    status, _, err = quick_cli("run", benchmark_file, UNDECLARED, "loss.objective=cispo", f"output_dir={tmp_path}")
    assert (status, "might ignore it" in err, read_log(tmp_path).first("run_start")) == (2, True, None), err


@pytest.mark.slow
def test_audit_and_replay_confirm_a_variant_and_no_other(quick_cli, benchmark_file, tmp_path):
    settings = ["loss.objective=gspo", "loss.aggregation=sequence_mean", "loss.mask_truncated=true"]
    settings += ["loss.importance_mask=sequence", "loss.importance_bounds=[0.99,1.01]", "optimizer.mini_batches=2"]
    run = tmp_path / "run"
    assert quick_cli("run", benchmark_file, *settings, "max_steps=2", f"output_dir={run}")[0] == 1
    assert comparing.metrics(run)[0]["truncation_mask_fraction"] > 0
    assert [quick_cli(name, run)[0] for name in ("audit", "replay")] == [0, 0]

    declare(relabelled := shutil.copytree(run, tmp_path / "relabelled"), "loss.aggregation", "constant")
    assert failed_rules(quick_cli("replay", relabelled, "--json")[1].splitlines()[-1]) == {"grad_norm_error"}
    rewrite_steps(run, lambda step, metrics: metrics.update(truncation_mask_fraction=0.0))
    assert failed_rules(quick_cli("audit", run, "--json")[1]) == {"metrics"}


@pytest.mark.slow
def test_only_the_user_gets_an_objective_imported(quick_cli, benchmark_file, tmp_path, monkeypatch):
    run = tmp_path / "run"
    assert quick_cli("run", benchmark_file, SOFT_GATE, "max_steps=2", f"output_dir={run}")[0] == 1
    assert quick_cli("replay", run, SOFT_GATE)[0] == 0
    assert "comes from the run's log" in quick_cli("replay", run, "loss.objective=clip")[2]

    declare(run, "loss.objective", "their_loss:objective")
    (tmp_path / "their_loss.py").write_text("import pathlib\npathlib.Path(__file__).with_name('imported').touch()")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    assert [quick_cli("audit", run)[0], quick_cli("evaluate", run / "config.yaml")[0]] == [0, 0]
    stored = ([name, run / "config.yaml"] for name in ("run", "bench", "doctor", "tune", "calibrate"))
    for arguments in (["replay", run], *stored):
        status, _, err = quick_cli(*arguments)
        assert (status, "add loss.objective=their_loss:objective" in err) == (2, True), err
    assert not (tmp_path / "imported").exists()
    status, _, err = quick_cli("replay", run, "loss.objective=their_loss:objective")
    assert (status, "has no attribute 'objective'" in err) == (2, True), err
    assert (tmp_path / "imported").exists()


@pytest.mark.slow
def test_a_trainer_gets_its_options_and_no_file_their_secrets(quick_cli, benchmark_file, tmp_path, monkeypatch):
    key, secret, run = "system.trainer_options", "correct-horse", tmp_path / "run"
    status, _, err = quick_cli("run", benchmark_file, PLAIN, f"{key}.api_key={secret}")
    assert (status, "env:VARIABLE" in err, secret in err) == (2, True, False), err
    options = [f"{key}.api_key=env:FIRST", f"{key}.stages=4", "max_steps=1"]
    assert f"{key} refers to env:FIRST" in quick_cli("run", benchmark_file, PLAIN, *options)[2]

    monkeypatch.setenv("FIRST", secret)
    quick_cli("run", benchmark_file, f"{FAULTY}:NotingOptions", *options, f"output_dir={run}")
    assert NotingOptions.seen == {"api_key": secret, "stages": 4}
    assert secret in secret_texts(load_config(str(run / "config.yaml")).system)  # which the console redacts
    assert read_log(run).value(key) == {"api_key": "env:FIRST", "stages": 4}
    assert [path for path in run.rglob("*") if path.is_file() and secret.encode() in path.read_bytes()] == []
    assert quick_cli("audit", run)[0] == 0
    assert f"ignores {key}" in quick_cli("run", benchmark_file, *options, f"output_dir={tmp_path / 'ours'}")[2]
