import gc
import json
import shutil
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from safetensors.torch import save_file as save_tensors

from reasoning_grpo.models.folders import model_sha256
from reasoning_grpo.output.token_records import FORMAT, SEGMENTED_FORMAT
from reasoning_grpo.records import Completion
from reasoning_grpo.tools.review.replay.scoring import Scorer
from tests.miniature import SEGMENTED
from tests.processes import DEADLINE, ROOT
from tests.replay import forgeries
from tests.replay.forgeries import declare_a_schedule, hide_the_engine, plugged_in
from tests.tampering import declare, failed_rules, rewrite, rewrite_steps


@pytest.fixture
def run(finished_run, tmp_path):
    return shutil.copytree(finished_run[0], tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints", "wandb"))


@dataclass
class Forgery:
    step: int
    rule: str
    settings: tuple = ()
    forger: type | None = None  # the engine or trainer that makes the run
    cover: object = None  # edits the run afterwards


def other_schedule(run, lag, segments):
    declare_a_schedule(run, lag, segments)
    hide_the_engine(run)


# With this seed the first step makes an update. Until one has, all versions of the weights are the same.
LEARNING = [*SEGMENTED, "seed=7"]
FORGERIES = {
    "twice the learning rate": Forgery(
        2,
        "logprob_gap",
        ["optimizer.learning_rate=0.0006"],
        cover=partial(declare, key="opt_base_learning_rate", value=0.0003),
    ),
    "an extra update on evaluation problems": Forgery(4, "logprob_gap", forger=forgeries.TrainingOnTheEvaluation),
    "an undeclared lag": Forgery(2, "logprob_gap", ["rollout.max_lag=1"], cover=forgeries.hide_the_lag),
    "more lag than declared, with segments": Forgery(
        2, "logprob_gap", [*LEARNING, "rollout.max_lag=3"], cover=partial(other_schedule, lag=2, segments=3)
    ),
    "less lag than declared, with segments": Forgery(
        2, "logprob_gap", [*LEARNING, "rollout.max_lag=2"], cover=partial(other_schedule, lag=3, segments=3)
    ),
    "undeclared segments": Forgery(
        3, "logprob_gap", [*LEARNING, "rollout.max_lag=2"], cover=partial(other_schedule, lag=2, segments=1)
    ),
    "segments that were only declared": Forgery(
        2, "logprob_gap", [*LEARNING[1:], "rollout.max_lag=2"], cover=partial(other_schedule, lag=2, segments=3)
    ),
    "other segments, by their seeds": Forgery(
        1, "seeded_draw", [*LEARNING, "rollout.max_lag=2"], cover=partial(declare_a_schedule, lag=2, segments=2)
    ),
    "top-k sampling": Forgery(1, "plausibility", forger=forgeries.TopK),
    "half the completions from a second try, under another engine's name": Forgery(
        1, "seeded_draw", forger=forgeries.HalfReseeded, cover=hide_the_engine
    ),
    "a temperature of 0.8 in another engine": Forgery(
        1,
        "plausibility",
        ["prompts_per_step=12", "selection.min_candidates=null"],
        forger=forgeries.Cooler,
        cover=hide_the_engine,
    ),
    "a right answer written into a sampled evaluation": Forgery(
        2, "seeded_draw", ["eval.samples=3"], forger=forgeries.WritingIntoASampledEvaluation
    ),
    "undeclared mini-batches": Forgery(
        1,
        "grad_norm_error",
        ["optimizer.mini_batches=2", "seed=7"],
        cover=partial(declare, key="optimizer.mini_batches", value=1),
    ),
    "a right answer written in": Forgery(3, "seeded_draw", forger=forgeries.WritingIn),
    "right answers written in by another engine": Forgery(
        1, "plausibility", forger=forgeries.WritingInHalfOfStep1, cover=hide_the_engine
    ),
    "an edited evaluation": Forgery(2, "greedy_shortfall", forger=forgeries.WritingIntoAGreedyEvaluation),
}


@pytest.mark.slow
@pytest.mark.parametrize("forgery", FORGERIES.values(), ids=FORGERIES)
def test_a_forgery_passes_the_audit_and_replay_names_its_first_false_step(cli, make_run, verdict, forgery):
    run = make_run(*forgery.settings, steps=min(forgery.step + 1, 4), forger=forgery.forger)
    if forgery.cover:
        forgery.cover(run)
    status, out, _ = cli("audit", run)
    assert status == 0, out
    step, rules = verdict(run)
    assert (step, forgery.rule in rules) == (forgery.step, True), rules


@pytest.mark.slow
def test_quick_leaves_out_the_earlier_evaluations_and_says_so(quick_cli, make_run, verdict):
    run = make_run(forger=forgeries.WritingIntoAGreedyEvaluation)
    status, out, _ = quick_cli("replay", run, "--quick")
    assert (status, "the 1 evaluations before the last" in out) == (0, True)
    assert verdict(run, "--quick", "--steps=3") == (2, {"greedy_shortfall"})
    assert verdict(run, "--steps=1") == (None, set())


@pytest.mark.slow
def test_an_initial_checkpoint_that_was_already_trained(cli, make_run, verdict, finished_run, models, tmp_path):
    assert cli("export", finished_run[0], tmp_path / "trained")[0] == 0
    run = make_run(f"model.name={tmp_path / 'trained'}")
    assert verdict(run) == (None, set())
    declare(run, "model.name", str(models()))
    step, rules = verdict(run)
    assert (cli("audit", run)[0], step, {"model", "logprob_gap"} <= rules) == (0, 1, True)
    declare(run, "model_sha256", model_sha256(models()))
    assert {"model", "logprob_gap"} & verdict(run)[1] == {"logprob_gap"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        ["rollout.max_lag=1", "rollout.temperature=0.7", "optimizer.warmup_steps=2"],
        [*LEARNING, "rollout.max_lag=3", "rollout.max_new_tokens=7"],
        ["loss.kl_weight=0.1", "optimizer.updates_per_step=2", "system.engine_sequences=25"],
        ["optimizer.mini_batches=3", "eval.samples=2", "rollout.temperature=0.7"],
        ["selection.candidates=4", "selection.min_candidates=null", "prompts_per_step=2"],  # steps with no update
    ],
)
def test_honest_recipes_are_confirmed(make_run, verdict, settings):
    run = make_run(*settings)
    assert verdict(run, "system.micro_batch_tokens=40") == (None, set())
    hide_the_engine(run)
    assert verdict(run) == (None, set())


@pytest.mark.slow
def test_another_engines_honest_draws_are_confirmed_with_a_warning(quick_cli, make_run):
    run = make_run(forger=forgeries.Reseeded)
    declare(run, "generation_backend", "vllm")
    assert "error [platform]" in quick_cli("replay", run)[1]
    hide_the_engine(run)
    status, out, _ = quick_cli("replay", run)
    assert (status, "warning [draws]" in out, "tested by statistics." in out) == (0, True, True), out
    declare(run, "follows_sampling_rule", True)  # a claim cannot make the evidence any better
    assert "error [seeded_draw]" in quick_cli("replay", run)[1]


@pytest.mark.slow
def test_a_lagged_run_may_resume_with_another_engine(quick_cli, benchmark_file, verdict, tmp_path):
    """The third step's completions were generated before the resume, by an engine whose draws cannot be recomputed."""
    settings = [f"output_dir={tmp_path}", "system.checkpoint_every=2", "rollout.max_lag=1", "resume=true"]
    quick_cli("run", benchmark_file, *settings, plugged_in(forgeries.Reseeded), "max_steps=2")
    hide_the_engine(tmp_path)
    quick_cli("run", benchmark_file, *settings, "max_steps=4")
    assert verdict(tmp_path) == (None, set())


@pytest.mark.slow
def test_bfloat16_is_confirmed_in_either_precision_and_noticed_under_the_name_of_fp32(quick_cli, make_run, verdict):
    run = make_run("system.precision=bfloat16", "optimizer.dither=true", steps=3)
    status, out, _ = quick_cli("replay", run)
    assert (status, "precision]" in out) == (0, False)
    status, out, _ = quick_cli("replay", run, "system.precision=fp32")
    assert (status, "warning [other-precision]" in out) == (0, True)
    for part in ("linear", "attn", "comm"):
        declare(run, f"lowest_numerical_precision_in_{part}", "fp32")
    assert verdict(run) == (None, {"platform"})
    declare(run, "system.precision", "fp32")
    assert "warning [precision] From step 1 on" in quick_cli("replay", run)[1]


@pytest.mark.slow
def test_what_a_replay_holds_does_not_grow_with_the_lag(make_run, verdict, monkeypatch):
    held, draws = [], Scorer.draws

    def counting(self, recorded):
        if self._learner.version == 1:
            gc.collect()
            kinds = Counter(map(type, gc.get_objects()))
            values = sum(one.numel() for one in gc.get_objects() if type(one) is torch.Tensor)
            held.append(np.array([kinds[Completion], kinds[torch.nn.Parameter], values]))
        return draws(self, recorded)

    monkeypatch.setattr(Scorer, "draws", counting)
    most = {}
    for lag in (1, 7):
        run = make_run(*SEGMENTED[1:], f"rollout.max_lag={lag}", steps=9)
        held.clear()
        assert verdict(run) == (None, set())
        most[lag] = np.max(held, axis=0)
        shutil.rmtree(run)
    assert (most[7] - most[1] < [8, 8, 20_000]).all(), most  # a step has 128 completions, the model 80,000 values


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tamper", "rule"),
    [
        (
            lambda path: change_tokens(path, "versions", lambda versions: versions[:1].fill(1), SEGMENTED_FORMAT),
            "weights",
        ),
        (lambda path: save_file({"lengths": load_file(path)["lengths"]}, path, FORMAT), "records"),
        (Path.unlink, "records"),
    ],
)
def test_the_audit_reads_each_tokens_version(cli, make_run, tamper, rule):
    run = make_run(*SEGMENTED, "rollout.max_lag=2", steps=2)
    tamper(run / TOKENS)
    assert failed_rules(cli("audit", run, "--json")[1]) == {rule}


@pytest.mark.slow
@pytest.mark.parametrize("lag", [0, 1])
def test_a_resumed_run_is_confirmed_from_its_first_step(quick_cli, replayed, benchmark_file, tmp_path, lag):
    settings = [f"output_dir={tmp_path}/run", "system.checkpoint_every=2", f"rollout.max_lag={lag}", "resume=true"]
    for steps in (3, 5):
        quick_cli("run", benchmark_file, *settings, f"max_steps={steps}")
    reply = replayed(tmp_path / "run")
    assert (reply["confirmed"], reply["confirmed_steps"]) == (True, 5), reply


@pytest.mark.slow
@pytest.mark.usefixtures("warm_start")
def test_two_real_ranks_confirm_one_ranks_run_and_stop_together_at_a_false_step(run):
    declare(run, "system.engine", "no_such_module:Engine")  # never imported
    change_tokens(run / "rollout_tokens/step_000004.safetensors", "logprobs", lambda values: values[:20].fill(-9))
    (run / "torch.py").write_text("raise SystemExit('imported from the working folder')")
    program = [Path(sys.executable).with_name("reasoning-grpo"), "replay", ".", "system.ranks=2", "--json"]
    process = subprocess.run(program, cwd=run, capture_output=True, text=True, timeout=DEADLINE)
    reply = json.loads(process.stdout)
    assert (process.returncode, reply["first_false_step"], reply["confirmed_steps"]) == (1, 4, 3), process.stderr
    assert "logprob_gap" in failed_rules(process.stdout)


def change_tokens(path, name, change, metadata=FORMAT):
    arrays = {key: np.array(array) for key, array in load_file(path).items()}
    change(arrays[name])
    save_file(arrays, path, metadata)


def reword(rows):
    wrong = rows[0]["verdicts"].index("wrong")
    rows[0]["completions"][wrong] += "abc"


def go_past_a_stop(run):
    def change(ids):
        special = np.flatnonzero(np.isin(ids[:-1], (1, 3)))  # these decode to nothing, as a stop token does
        ids[special] = 0

    change_tokens(run / TOKENS, "token_ids", change)


def raise_the_norm(run):
    rewrite_steps(run, lambda step, metrics: step == 2 and metrics.update(grad_norm=99.0))


def store_in_float8(run):
    tensors = {name: torch.tensor(array.astype(float)) for name, array in load_file(run / TOKENS).items()}
    save_tensors({name: tensor.to(torch.float8_e4m3fn) for name, tensor in tensors.items()}, run / TOKENS, FORMAT)


TOKENS = "rollout_tokens/step_000002.safetensors"


@pytest.mark.parametrize(
    ("tamper", "rule"),
    [
        (lambda run: rewrite(run / "rollouts/step_000002.jsonl", reword), "text"),
        (lambda run: change_tokens(run / TOKENS, "token_ids", lambda ids: ids[:1].fill(999)), "text"),
        (go_past_a_stop, "text"),
        (lambda run: change_tokens(run / TOKENS, "logprobs", lambda values: values[:1].fill(np.nan)), "logprob_gap"),
        (lambda run: change_tokens(run / TOKENS, "lengths", lambda lengths: lengths[:1].fill(99)), "records"),
        (lambda run: change_tokens(run / TOKENS, "lengths", len, {"format_version": "2"}), "records"),
        (lambda run: (run / TOKENS).write_bytes(b"cut"), "records"),
        (lambda run: (run / "eval_tokens/step_000002.safetensors").unlink(), "records"),
        (lambda run: rewrite(run / "rollouts/step_000002.jsonl", lambda rows: rows.reverse()), "order"),
        (store_in_float8, "records"),
        (raise_the_norm, "grad_norm_error"),
    ],
)
def test_an_edited_record_is_named(verdict, run, tamper, rule):
    tamper(run)
    step, rules = verdict(run)
    assert (step, rule in rules) == (2, True), rules


@pytest.mark.slow
def test_a_closed_run_must_name_the_pinned_model(verdict, submission, models):
    assert verdict(submission / "result_1.txt") == (None, set())
    declare(submission / "run_1", "model.name", str(models("qwen2")))
    assert verdict(submission / "run_1") == (None, {"closed-division"})


def test_a_model_that_moved_is_asked_for(cli, verdict, run, models):
    declare(run, "model.name", "/elsewhere/model")
    assert "Give its folder here with model.name=" in cli("replay", run)[2]
    assert verdict(run, f"model.name={models()}", "--steps=1") == (None, set())


@pytest.mark.slow
def test_a_model_in_a_home_folder_is_found_or_asked_for(cli, verdict, run, models, monkeypatch):
    declare(run, "model.name", f"~/{models().name}")  # as a package writes it
    monkeypatch.setenv("HOME", str(run))
    assert f"was in ~/{models().name}. Give its folder here" in cli("replay", run)[2]
    assert verdict(run, f"model.name={models()}", "--steps=1") == (None, set())
    monkeypatch.setenv("HOME", str(models().parent))
    assert verdict(run, "--steps=1") == (None, set())


def test_a_secret_that_an_earlier_release_recorded_goes_no_further(quick_cli, run, tmp_path):
    secret = "swordfish-1234"
    declare(run, "system.engine_options", {"api_key": secret, "url": f"http://user:{secret}@127.0.0.1"})
    status, out, err = quick_cli("replay", run, "--steps=1", f"output_dir={tmp_path / 'replay'}")
    assert (status, secret in out + err) == (0, False), out + err
    written = [path.read_bytes() for path in (tmp_path / "replay").rglob("*") if path.is_file()]
    assert written
    assert not any(secret.encode() in content for content in written)


@pytest.mark.slow
@pytest.mark.parametrize("trainer", ["tests.replay.trainers:WithLogits", "tests.training.faulty_trainers:Sharded"])
def test_a_custom_trainer_replays_with_its_own_logits_or_with_a_copy(verdict, run, trainer):
    assert verdict(run, f"system.trainer={trainer}", "--steps=3") == (None, set())


@pytest.mark.slow
def test_a_small_difference_in_fp32_warns_a_reviewer_and_fails_a_ported_trainer(make_run, quick_cli, verdict):
    declare(run := make_run("optimizer.learning_rate=0.000315", steps=2), "opt_base_learning_rate", 0.0003)
    status, out, _ = quick_cli("replay", run)
    assert (status, "warning [precision] From step 2 on" in out) == (0, True)
    assert verdict(run, "system.trainer=tests.replay.trainers:WithLogits") == (2, {"logprob_gap"})


@pytest.mark.slow
def test_a_trainers_own_logits_are_the_ones_that_are_tested(quick_cli, verdict, run):
    step, rules = verdict(run, "system.trainer=tests.replay.trainers:WithWrongLogits")
    assert (step, "logprob_gap" in rules) == (1, True), rules
    status, _, err = quick_cli("replay", run, "system.trainer=tests.replay.trainers:WithTooFewLogits")
    assert (status, "`map_logits` must return" in err) == (2, True), err


@pytest.mark.slow
def test_what_cannot_be_replayed_is_refused(cli, run, submission, tmp_path):
    (tmp_path / "other.txt").write_text("no log")
    for arguments, message in [
        ([ROOT / "tests/stored/release_1/run"], "made before runs recorded them"),
        ([run, "optimizer.learning_rate=0.1"], "takes only system keys"),
        ([run, "model.name=another"], "takes only system keys"),
        ([submission], "holds 3 runs"),
        ([tmp_path / "other.txt"], "not a run of this benchmark"),
    ]:
        status, _, err = cli("replay", *arguments)
        assert (status, message in err) == (2, True), err
