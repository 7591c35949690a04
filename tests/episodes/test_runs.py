"""Whole runs of `guess`: layouts, resuming, review and the report."""

import json
import shutil
from functools import partial

import pytest
from safetensors.numpy import load_file, save_file

from reasoning_grpo.commands import run as run_command
from reasoning_grpo.config import load_config
from reasoning_grpo.launch.nodes import Node
from reasoning_grpo.output.checkpoints import read_manifest
from reasoning_grpo.output.folder import RunFolder
from reasoning_grpo.output.source import custom_source
from reasoning_grpo.output.token_records import SEGMENTED_FORMAT
from tests import comparing
from tests.conftest import ranks_in_this_process
from tests.episodes.chat import ENVIRONMENTS
from tests.miniature import last_of_each_key, read_rows
from tests.processes import command, kill_all, running
from tests.tampering import declare, failed_rules, rewrite

SMALL = [
    *("division=open", "seed=1", "max_steps=4", "prompts_per_step=6", "data.eval_limit=16", "eval.target=0.01"),
    *("data.eval_sha256=null", "system.engine=transformers", "system.verifier_workers=1"),
]
# Segments of 8 tokens end within turns, at their ends and at replies. Some episodes are truncated.
SEGMENTED = [*SMALL, "rollout.max_new_tokens=48", "rollout.segments=6", "rollout.max_lag=5"]
CUSTOM = f"{ENVIRONMENTS}:OwnReward"


@pytest.fixture(scope="module")
def made(job, made_once):
    def make(settings, folder):
        with ranks_in_this_process(job):
            assert run_command.run(load_config("guess", [*settings, f"output_dir={folder}"]), "guess", Node()) == 0
        return folder

    return lambda name, *settings: made_once(f"guess_{name}", partial(make, settings))


@pytest.fixture(scope="module")
def honest(made):
    return made("honest", *SEGMENTED, "system.checkpoint_last=true")


@pytest.fixture(scope="module")
def custom(made):
    return made("custom", *SMALL, f"environment.name={CUSTOM}", "selection.min_candidates=4")


@pytest.fixture
def copy(honest, tmp_path):
    return shutil.copytree(honest, tmp_path / "copy")


@pytest.mark.slow
def test_a_run_with_segments_is_confirmed_by_its_seeds(quick_cli, honest):
    status, out, _ = quick_cli("replay", honest, "--seed=1", "--json")
    replayed = json.loads(out.splitlines()[-1])
    assert (status, replayed["confirmed_steps"], replayed["evidence"]) == (0, 4, "seeds")
    assert replayed["accuracy"]["measured"] == replayed["accuracy"]["logged"]
    assert max(step["grad_norm_error"] for step in replayed["steps"]) < 1e-3
    rows = comparing.metrics(honest)
    assert (min(row["turns"] for row in rows) > 3, sum(row["cut_off"] for row in rows) > 0) == (True, True)


def episodes_in_flight(run):
    samples = read_manifest(RunFolder(run).checkpoints.published()[-1]).progress.samples
    return {sample.id: (sample.completion.token_ids, sample.turns, sample.pending_reply) for sample in samples}


def first_long_episode(rows):
    return next(turns for row in rows for turns in row["turns"] if len(turns) > 2)


def other_reply(rows):
    replies = first_long_episode(rows)[0]["replies"]
    replies[0] = "Lower.\n" if replies[0] == "Higher.\n" else "Higher.\n"


def claimed_failure(rows):
    row = next(row for row in rows if "wrong" in row["verdicts"])
    candidate = row["verdicts"].index("wrong")
    row["verdicts"][candidate], row["turns"][candidate][-1]["errors"] = "timeout", 1


def other_graded_text(rows):
    rows[0]["completions"][0] += " "


def no_turns(rows):
    del rows[0]["turns"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("forge", "rule"),
    [(other_reply, "reply"), (claimed_failure, "reply"), (other_graded_text, "episode"), (no_turns, "episode")],
)
def test_the_audit_finds_a_forged_episode(cli, copy, forge, rule):
    rewrite(RunFolder(copy).rollouts(2), forge)
    status, out, _ = cli("audit", copy, "--json")
    assert (status, rule in failed_rules(out)) == (1, True)


@pytest.mark.slow
def test_an_episode_past_the_declared_max_turns_fails(cli, copy):
    declare(copy, "environment.max_turns", 4)
    assert "episode" in failed_rules(cli("audit", copy, "--json")[1])


@pytest.mark.slow
def test_a_reply_that_is_forged_only_in_the_token_ids_fails_the_replay(quick_cli, copy):
    """The model would have read the answer, where the row shows the true reply."""
    path, (first, *_) = RunFolder(copy).rollout_tokens(2), read_rows(RunFolder(copy).rollouts(2))[0]["turns"][0]
    arrays = load_file(path)
    assert first["reply_tokens"] == 1
    arrays["token_ids"][first["tokens"]] = 20
    save_file(arrays, path, SEGMENTED_FORMAT)
    status, out, _ = quick_cli("replay", copy, "--json")
    assert (status, failed_rules(out.splitlines()[-1])) == (1, {"text"})


@pytest.mark.slow
def test_a_custom_environment_is_run_only_if_the_reviewer_names_it(quick_cli, custom, tmp_path):
    rewards = {reward for row in read_rows(RunFolder(custom).rollouts(1)) for reward in row["rewards"]}
    assert rewards == {0, 0.5, 1}
    assert quick_cli("replay", custom, "--environment", CUSTOM)[0] == 0
    assert quick_cli("replay", custom, "--steps=1", f"environment.name={CUSTOM}")[0] == 0

    unknown = shutil.copytree(custom, tmp_path / "unknown")
    declare(unknown, "environment.name", "no_such_module:Class")  # importing it would fail
    status, out, _ = quick_cli("audit", unknown)
    assert (status, "--environment" in out) == (0, True)
    status, _, err = quick_cli("replay", unknown)
    assert (status, "--environment no_such_module:Class" in err) == (2, True)
    status, out, _ = quick_cli("review", unknown, "--replay", "--json")
    assert [test["status"] for test in json.loads(out)["tests"] if test["test"] == "replay"] == ["skipped"]


@pytest.mark.slow
def test_a_forged_reward_of_an_environment_fails(cli, custom, tmp_path):
    def forge(rows):
        row = next(row for row in rows if row["reward"] == 0)
        row["reward"] = 0.5

    forged = shutil.copytree(custom, tmp_path / "forged")
    rewrite(RunFolder(forged).evaluation(4), forge)
    assert failed_rules(cli("audit", forged, "--environment", CUSTOM, "--json")[1]) == {"grading"}


@pytest.mark.slow
def test_an_environment_that_is_not_deterministic_is_not_called_a_forgery(quick_cli, made):
    fickle = f"{ENVIRONMENTS}:Fickle"
    run = made("fickle", *SMALL, f"environment.name={fickle}")
    status, out, _ = quick_cli("replay", run, "--environment", fickle, "--json")
    assert (status, failed_rules(out), json.loads(out)["first_false_step"]) == (1, {"not-deterministic"}, None)


@pytest.mark.slow
def test_an_environment_that_never_works_stops_the_run(quick_cli, tmp_path):
    settings = [*SMALL, f"environment.name={ENVIRONMENTS}:OutOfOrder", f"output_dir={tmp_path}"]
    status, _, err = quick_cli("run", "guess", *settings)
    assert (status, "out of order" in err, (tmp_path / "rollouts" / "step_000002.jsonl").exists()) == (2, True, False)


def test_a_package_holds_the_source_of_a_custom_environment():
    config = load_config("guess", ["division=open", "environment.name=examples.calculator:Calculator"])
    assert "examples/calculator.py" in custom_source(config)


@pytest.mark.slow
def test_the_report_shows_an_episode_turn_by_turn_and_escapes_it(cli, copy, tmp_path):
    def forge(rows):
        for row in rows:
            row["turns"][0]["replies"] = ["<script>reply</script>"]

    rewrite(RunFolder(copy).evaluation(4), forge)
    cli("report", copy, "-o", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert ("<script>" in page, "&lt;script&gt;reply" in page) == (False, True)
    assert page.count("<b>Model</b>It is from") > page.count("<b>Reply</b>Higher.") > 10


@pytest.mark.slow
def test_an_engine_and_a_trainer_of_earlier_releases_give_the_same_episodes(made, honest):
    earlier = made(
        "earlier",
        *(setting for setting in SEGMENTED if not setting.startswith("system.engine")),
        "system.engine=tests.episodes.test_sessions:GenerateOnly",
        "system.trainer=examples.plain_trainer:PlainTrainer",
    )
    comparing.assert_equal_up_to_rounding(earlier, honest)


@pytest.mark.slow
@pytest.mark.usefixtures("warm_start")
def test_a_killed_run_resumes_to_the_episodes_of_an_unbroken_one_in_another_layout(quick_cli, honest, tmp_path):
    apart = [
        *SEGMENTED,
        "system.ranks=3",
        "system.rollout_ranks=2",
        "system.checkpoint_every=2",
        f"output_dir={tmp_path}",
    ]
    stalling = last_of_each_key(*apart, "system.engine=tests.rollout.faulty_engines:Stalling")
    with running("run", "guess", *stalling, until="Checkpoint") as (launcher, ranks):
        kill_all(launcher, ranks)
    assert any(pending_reply for *_, pending_reply in episodes_in_flight(tmp_path).values())
    process = command("run", "guess", *apart, "resume=true")
    assert process.returncode == 0, process.stderr
    assert comparing.records(tmp_path) == comparing.records(honest)
    assert episodes_in_flight(tmp_path) == episodes_in_flight(honest)  # those with a pending reply reach no record
    for step in range(1, 5):
        resumed, unbroken = (load_file(RunFolder(run).rollout_tokens(step)) for run in (tmp_path, honest))
        assert resumed["logprobs"] == pytest.approx(unbroken["logprobs"], abs=1e-3)
    assert quick_cli("audit", tmp_path)[0] == 0


@pytest.mark.vllm
@pytest.mark.usefixtures("warm_start")
def test_real_vllm_on_two_ranks_of_one_engine(quick_cli, tmp_path):
    settings = [setting for setting in SEGMENTED if not setting.startswith("system.engine")]
    settings += ["system.engine=vllm", "system.ranks=2", "system.engine_tensor_parallel=2", f"output_dir={tmp_path}"]
    process = command("run", "guess", *settings)
    assert process.returncode == 0, process.stderr
    assert max(row["logprob_gap"] for row in comparing.metrics(tmp_path)) < 1e-4
    assert quick_cli("replay", tmp_path, "--seed=1", "system.ranks=1")[0] == 0
