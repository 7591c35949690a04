import hashlib
import itertools
import json
import shutil
import subprocess
import sys
from dataclasses import asdict

import pytest

from reasoning_grpo.config import changed, load_config
from reasoning_grpo.errors import BadInput, Interrupted
from reasoning_grpo.output.log import read_log
from reasoning_grpo.tools.doctor.host_checks import HostChecks
from reasoning_grpo.tools.review.rules.system_description import TO_FILL
from reasoning_grpo.tools.review.scoring.references import Point, References
from reasoning_grpo.tools.submit.eligibility import require_eligible
from reasoning_grpo.training.learner import Learner
from tests.tampering import failed_rules, rewrite, set_event


def description(results):
    return results.parents[2] / "systems" / "unnamed.json"


def describe(results, **fields):
    stored = json.loads(description(results).read_text()) | fields
    description(results).write_text(json.dumps({name: value for name, value in stored.items() if value is not None}))


def in_every_log(results, key, **changes):
    for log in results.glob("result_*.txt"):
        set_event(log, key, **changes)


def without_draw(events):
    events[:] = [event for event in events if event["key"] != "seed_draw"]


@pytest.mark.slow
def test_one_command_makes_a_submission_that_passes(cli, submission):
    names = [f"{kind}_{number}{end}" for kind, end in (("result", ".txt"), ("run", "")) for number in range(3)]
    assert sorted(path.name for path in submission.iterdir()) == ["report.html", *names]
    seeds = [int(hashlib.sha256(f"submission/{'0' * 32}/3/3/{n}".encode()).hexdigest()[:16], 16) for n in range(3)]
    assert [read_log(submission / name).value("seed") for name in names] == [seed // 2 % 2**31 for seed in seeds] * 2
    fields = json.loads(description(submission).read_text())
    assert (fields["submitter"], fields["cooling"], fields["number_of_nodes"]) == ("reference", TO_FILL, "1")
    for command in ("check", "audit", "score"):
        status, out, _ = cli(command, submission.parents[2])
        assert status == 0, out
        assert command == "audit" or "provisional" in out
    assert "warning [system]" in cli("check", submission)[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tamper", "rule"),
    [
        (lambda results: (results / "result_2.txt").unlink(), "runs"),
        (lambda results: shutil.copy(results / "result_0.txt", results / "result_3.txt"), "draw"),
        (lambda results: (results / "result_2.txt").rename(results / "result_3.txt"), "runs"),
        (lambda results: set_event(results / "result_1.txt", "seed", value=2), "draw"),
        (lambda results: in_every_log(results, "seed_draw", value="chosen"), "draw"),
        (lambda results: [rewrite(log, without_draw) for log in results.glob("result_*")], "draw"),
        (lambda results: in_every_log(results, "opt_base_learning_rate", value=0.5), "range"),
        (lambda results: in_every_log(results, "opt_learning_rate_warmup_steps", value=11), "range"),
        (lambda results: describe(results, submitter="Another"), "system"),
        (lambda results: describe(results, accelerators_per_node=8), "system"),
        (lambda results: describe(results, accelerator_model_name="NVIDIA H100"), "system"),
        (lambda results: in_every_log(results, "device", value="NVIDIA H100"), "system"),
        (lambda results: set_event(results / "result_1.txt", "submission_org", value="Another"), "hyperparameters"),
        (lambda results: shutil.copy(results / "result_0.txt", results / "result_1.txt"), "seeds"),
        (lambda results: set_event(results / "result_1.txt", "opt_base_learning_rate", value=0.1), "hyperparameters"),
        (lambda results: set_event(results / "result_1.txt", "rollout.max_lag", value=1), "hyperparameters"),
        (lambda results: set_event(results / "result_1.txt", "system.ranks", value=8), "hyperparameters"),
        (lambda results: set_event(results / "result_1.txt", "cache_clear", value=False), "cache"),
        (lambda results: results.rename(results.with_name("gsm8k")), "layout"),
        (lambda results: description(results).unlink(), "system"),
        (lambda results: description(results).write_text("[1,"), "system"),
        (lambda results: describe(results, cooling=None), "system"),
        (lambda results: describe(results, status="soon"), "system"),
        (lambda results: describe(results, number_of_nodes=2), "system"),
        (lambda results: (results / "result_0.txt").write_bytes(b""), "format"),
    ],
)
def test_tampering_is_caught_by_its_rule(cli, submission, tamper, rule):
    tamper(submission)
    status, out, _ = cli("check", "--json", submission.parents[2])
    assert (status, rule in failed_rules(out)) == (1, True), out
    assert cli("score", submission.parents[2])[0] == 1


@pytest.mark.slow
def test_files_as_windows_saves_them_read_the_same(cli, submission):
    describe(submission, number_of_nodes=1, cooling="air – 20 °C")
    before = [cli(command, "--json", submission) for command in ("check", "audit", "score")]
    for path in [*submission.rglob("*.txt"), *submission.rglob("*.jsonl"), description(submission)]:
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert [cli(command, "--json", submission) for command in ("check", "audit", "score")] == before


@pytest.mark.slow
def test_one_run_may_miss_and_two_may_not(quick_cli, submission, tmp_path):
    for number, verdict in ((0, 0), (1, 1)):
        missed = tmp_path / f"missed_{number}"
        draw = read_log(submission / f"result_{number}.txt").seed_plan
        assert quick_cli("run", "sevens", "max_steps=2", f"seed={draw.seed}", f"output_dir={missed}")[0] == 1
        set_event(missed / "result.txt", "cache_clear", value=True)
        event = {"key": "seed_draw", "value": draw.nonce, "metadata": asdict(draw)}
        rewrite(missed / "result.txt", lambda events, event=event: events.insert(1, events[0] | event))
        shutil.rmtree(submission / f"run_{number}")
        shutil.copy(missed / "result.txt", submission / f"result_{number}.txt")
        missed.rename(submission / f"run_{number}")
        assert quick_cli("check", submission)[0] == verdict
        (score,) = json.loads(quick_cli("score", "--json", submission)[1])["scores"]
        slowest = max(read_log(submission / f"result_{other}.txt").seconds / 60 for other in (1, 2))
        assert score["minutes"] == (None if verdict else pytest.approx(slowest))


def test_a_description_of_accelerators_may_say_more_than_the_log(cli, submission):
    in_every_log(submission, "device", value="NVIDIA H100")
    in_every_log(submission, "micro_batch_size", value=8192)
    describe(submission, accelerators_per_node=1, accelerator_model_name="NVIDIA H100-SXM5-80GB")
    assert cli("check", submission)[0] == 0


@pytest.mark.slow
def test_more_runs_than_are_scored_and_none_may_be_left_out(quick_cli, submission, tmp_path, monkeypatch):
    monkeypatch.setattr("reasoning_grpo.tools.submit.submission.random_nonce", lambda config: "1")
    monkeypatch.setattr("reasoning_grpo.commands.report.report_runs", lambda *_, **__: 0)
    assert quick_cli("run", "sevens", "--runs=4", "--scored=3", f"output_dir={tmp_path / 'four'}")[0] == 0
    results = tmp_path / "four/results/unnamed/sevens"
    times = [read_log(results / f"result_{number}.txt").seconds / 60 for number in range(4)]
    (score,) = json.loads(quick_cli("score", "--json", results)[1])["scores"]
    assert score["minutes"] == pytest.approx(max(sorted(times[:3])[1], sorted(times[1:])[1]))
    assert (len(score["scored_runs"]), quick_cli("score", results)[1].count("(not scored)")) == (3, 1)

    status, out, _ = quick_cli("score", *(results / f"run_{number}" for number in range(3)))
    assert (status, "warning [draw]" in out) == (0, True)
    (results / "result_3.txt").unlink()
    assert "draw" in failed_rules(quick_cli("check", "--json", results)[1])
    assert failed_rules(quick_cli("check", "--json", shutil.copytree(results, tmp_path / "copy"))[1]) == {"draw"}
    in_every_log(results, "seed_draw", runs=3)
    assert failed_rules(quick_cli("check", "--json", results)[1]) == {"draw"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["--runs=2"], "--runs 3 or more"),
        (["--runs=3", "max_steps=5"], "The first evaluation follows step 14"),
        (["--runs=3", "prompts_per_step=64", "optimizer.learning_rate=5e-5"], "no reference at a batch of 256"),
    ],
)
def test_a_closed_submission_that_could_not_pass_makes_no_run(cli, tmp_path, settings, message):
    status, _, err = cli("run", "tiny", *settings, f"output_dir={tmp_path / 'new'}")
    assert (status, message in err, list(tmp_path.iterdir())) == (2, True, []), err


def test_nor_does_one_that_would_be_too_fast_or_is_another_submitters(submission, tmp_path, cli, monkeypatch):
    config, root = load_config("sevens"), submission.parents[2]
    require_eligible(config, 3, root)
    with pytest.raises(BadInput, match="has submitter 'reference', not 'Acme'"):
        require_eligible(changed(config, {"submission.org": "Acme"}), 3, root)
    point = Point(global_batch_size=config.samples_per_step, samples_to_converge=[10**6 + n for n in range(6)])
    slow = References(format_version=1, benchmark="sevens", points=[point])
    monkeypatch.setattr("reasoning_grpo.tools.submit.eligibility.references_of", lambda *_: slow)
    with pytest.raises(BadInput, match="too fast for the RCP test"):
        require_eligible(config, 3, root)


@pytest.mark.parametrize(
    ("settings", "status"),
    [([], "passed"), (["max_steps=5"], "failed"), (["max_steps=5", "division=open"], "warning")],
)
def test_doctor_has_a_row_for_that(settings, status):
    assert HostChecks(load_config("tiny", settings), None).submission().status == status


def test_a_submission_says_how_it_cleared_the_caches(submission):
    event = read_log(submission / "result_0.txt").first("cache_clear")
    assert (event.value, event.metadata["method"]) == (True, "evict_inputs")


@pytest.mark.slow
def test_a_resume_keeps_the_draw_the_logs_and_the_source(quick_cli, submission, monkeypatch):
    settings = ["run", "sevens", "--runs=3", f"output_dir={submission.parents[2]}", "resume=true"]
    monkeypatch.setattr("reasoning_grpo.commands.report.report_runs", lambda *_, **__: 0)
    first = read_log(submission / "result_0.txt")
    shutil.rmtree(submission / "run_0")
    status, _, err = quick_cli(*settings)
    assert (status, "result_0.txt is never overwritten" in err, read_log(first.path)) == (2, True, first), err
    first.path.unlink()
    with monkeypatch.context() as patch:
        patch.setattr("reasoning_grpo.output.source.own_source", lambda: {"other.py": b""})
        assert "The source has changed" in quick_cli(*settings)[2]
    assert quick_cli(*settings)[0] == 0
    assert read_log(first.path).seed_plan == first.seed_plan


def test_a_value_outside_its_range_starts_no_submission(cli, submission, tmp_path):
    status, _, err = cli("run", "sevens", "--runs=3", "optimizer.learning_rate=0.001", f"output_dir={tmp_path}/r")
    assert "optimizer.learning_rate is 0.001, outside the closed division's 0.00015 to 0.0006" in err
    assert (status, (tmp_path / "r").exists()) == (2, False)


def test_runs_are_refused_where_they_would_overwrite_or_repeat(cli, submission, tmp_path):
    status, _, err = cli("run", "sevens", "--runs=3", f"output_dir={submission.parents[2]}")
    assert (status, "never overwritten" in err) == (2, True)
    assert "fresh seed" in cli("run", "sevens", "--runs=3", "seed=1")[2]
    assert "only 3 runs" in cli("run", "sevens", "--runs=3", "--scored=4")[2]
    assert "Add --runs" in cli("run", "sevens", "--scored=3")[2]


def test_a_folder_without_logs_and_too_many_logs(cli, tmp_path, monkeypatch):
    assert "holds no result.txt" in cli("check", tmp_path)[2]
    monkeypatch.setattr("reasoning_grpo.tools.review.run_sets.MAX_RUNS", 1)
    for number in range(2):
        (tmp_path / f"result_{number}.txt").touch()
    assert "at most 1" in cli("check", tmp_path)[2]


@pytest.mark.slow
def test_no_reviewer_command_imports_torch(submission, tmp_path):
    program = f"""
import sys
from reasoning_grpo.cli import app

for command in ("check", "audit", "score", "rcp", "report", "review"):
    app([command, {str(submission)!r}], standalone_mode=False)
assert "torch" not in sys.modules and "matplotlib" in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True, capture_output=True)


@pytest.mark.slow
def test_an_interrupted_submission_is_finished_and_its_broken_attempt_stays(
    quick_cli, benchmark_file, tmp_path, monkeypatch
):
    settings = ["run", benchmark_file, "seed=null", "max_steps=3", "--runs=3", f"output_dir={tmp_path}"]
    results, updates = tmp_path / "results/unnamed/sevens", itertools.count(1)

    def interrupted(self, step, groups, probes, update=Learner.update):
        if next(updates) == 5:  # the second run's second step
            raise Interrupted("Stopped by SIGINT.")
        return update(self, step, groups, probes)

    monkeypatch.setattr(Learner, "update", interrupted)
    status, _, err = quick_cli(*settings)
    assert (status, f"resume=true output_dir={tmp_path}" in err) == (3, True), err
    first, seed = (results / "result_0.txt").read_bytes(), read_log(results / "run_1").value("seed")
    assert "finish it with resume=true" in quick_cli(*settings)[2]
    assert "the recipe changed" in quick_cli(*settings, "resume=true", "optimizer.learning_rate=0.1")[2]
    assert "planned for --runs 3" in quick_cli(*settings, "resume=true", "--runs=4")[2]
    status, _, err = quick_cli(*settings, "resume=true", "submission.org=Acme")
    assert (status, "Repeat it with submission.org=reference" in err) == (2, True), err
    with monkeypatch.context() as patch:  # a disk that is still full makes no further attempt
        patch.setattr(shutil, "copyfile", lambda source, _, copy=shutil.copyfile: copy(source, "/dev/full"))
        for _ in range(2):
            status, _, err = quick_cli(*settings, "resume=true")
            assert (status, "the disk has space" in err) == (3, True), err

    _, out, _ = quick_cli(*settings, "resume=true")
    assert [attempt.name for attempt in (results / "interrupted").iterdir()] == ["run_1_attempt_1"]
    assert "Run 0 (1 of 3) had finished, and is kept" in out
    assert (results / "result_0.txt").read_bytes() == first
    again = read_log(results / "result_1.txt")
    assert (again.value("seed"), again.first("resumed_from_step"), len(again.all("tracked_stats"))) == (seed, None, 3)
    assert (results / "result_2.txt").exists()
    for name in ("check", "score"):
        assert "warning [interrupted] result_1.txt" in quick_cli(name, tmp_path)[1]
    broken = results / "interrupted/run_1_attempt_1/result.txt"
    broken.write_text(broken.read_text().replace(f'"value": {seed}', '"value": 5'))
    assert "error [interrupted]" in quick_cli("check", tmp_path)[1]
    shutil.rmtree(results / "interrupted")
    assert "error [interrupted]" in quick_cli("check", tmp_path)[1]


@pytest.mark.slow
def test_a_submission_that_fails_its_own_check_does_not_exit_0(quick_cli, submission, tmp_path, monkeypatch):
    monkeypatch.setattr("reasoning_grpo.commands.report.report_runs", lambda *_, **__: 0)
    settings = ["run", "sevens", "--runs=3", f"output_dir={submission.parents[2]}", "resume=true"]
    assert quick_cli(*settings)[0] == 0
    describe(submission, submitter="Another")
    assert quick_cli(*settings)[0] == 1
