"""A custom task, from its file to its audit."""

import statistics

import pytest

from examples import countdown
from reasoning_grpo.records import Problem
from reasoning_grpo.verifier.rewards import Reward
from tests.miniature import read_rows, write_rows
from tests.processes import ROOT

OWN = "tests.verifier.own_rewards"


@pytest.fixture
def graded_run(quick_cli, benchmark_file, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"question": f"{n}?", "digits": [7]} for n in range(40)])
    settings = [f"data.train={rows}", "data.eval=null", "data.holdout=10", f"verifier.reward={OWN}:share_of_wanted"]
    settings += ["verifier.failure_reward=-1", "selection.bounds=[-0.9,1.9]", "optimizer.learning_rate=0.001"]
    status, _, err = quick_cli("run", benchmark_file, *settings, f"output_dir={tmp_path / 'run'}")
    assert status == 0, err
    return tmp_path / "run"


@pytest.mark.slow
def test_a_graded_reward_is_learned_recorded_and_audited(cli, quick_cli, graded_run, monkeypatch):
    groups = [row for path in sorted(graded_run.glob("rollouts/*")) for row in read_rows(path)]
    assert len({reward for group in groups for reward in group["rewards"]}) > 4
    for group in (group for group in groups if group["chosen"]):
        rewards = [group["rewards"][index] for index in group["chosen"]]
        assert -0.9 < statistics.mean(rewards) < 1.9
        expected = [(reward - statistics.mean(rewards)) / max(statistics.stdev(rewards), 1e-6) for reward in rewards]
        assert group["advantages"] == pytest.approx(expected)
    assert read_rows(graded_run / "metrics.jsonl")[-1]["eval_reward"] > 0.5
    assert cli("check", graded_run)[0] == cli("report", graded_run)[0] == 0
    assert "(reward " in (graded_run / "report.html").read_text()
    assert cli("audit", graded_run, f"--reward={OWN}:share_of_wanted")[0] == 0
    status, out, _ = cli("audit", graded_run, f"--reward={OWN}:constant")
    assert (status, "error [grading]" in out) == (1, True)
    status, out, _ = quick_cli("replay", graded_run, f"--reward={OWN}:share_of_wanted")
    assert (status, "Accuracy: " in out) == (0, True), out

    monkeypatch.setattr(Reward, "__init__", lambda *_: pytest.fail("a name from the log was imported"))
    for name in ("audit", "replay"):
        status, out, _ = quick_cli(name, graded_run)
        assert (status, "warning [reward]" in out, "Accuracy: " in out) == (0, True, False)
    last = sorted(graded_run.glob("evals/*"))[-1]
    write_rows(last, [row | {"reward": -5} for row in read_rows(last)])
    assert "error [reward]" in cli("audit", graded_run)[1]


@pytest.mark.slow
def test_a_reward_that_hangs_dies_raises_or_returns_no_number(capsys):
    texts = ["raise", "hang", "die", "nan", "text", "none", "true"]
    with Reward(f"{OWN}:unruly", workers=2, seconds=2, solved_at=1, failure_reward=-3) as reward:
        grades = reward.grade([(Problem("", "", ""), text) for text in texts])
    assert grades == [("fault", -3), ("timeout", -3), *[("fault", -3)] * 4, ("correct", 1)]
    assert capsys.readouterr().err.count("KeyError: 'raise'") == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["division=open", "verifier.reward=nowhere:reward"], "cannot import nowhere:reward"),
        (["division=open", f"verifier.reward={OWN}:one_argument"], "function of (completion, problem)"),
        ([f"verifier.reward={OWN}:constant"], "Add division=open"),
    ],
)
def test_a_reward_that_cannot_be_used_is_refused_at_once(cli, settings, message):
    status, _, err = cli("run", "tiny", *settings)
    assert (status, message in err) == (2, True), err


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        *((right, 1) for right in ("3*4+5", "5 + (4 \\times 3) = 17")),
        *((wrong, 0.1) for wrong in ("17", "3*4+5+5-5", "3+4+5")),
        *((junk, 0) for junk in ("__import__('os')", "3**4**5**9", "1/0", "(" * 300, "", "\0")),
    ],
)
def test_countdown(answer, expected):
    assert countdown.reward(f"So \\boxed{{{answer}}}", {"numbers": [3, 4, 5], "target": 17}) == expected


@pytest.mark.slow
def test_the_example_runs_and_a_run_that_learns_nothing_says_so(quick_cli, models, tmp_path):
    rows = write_rows(tmp_path / "countdown.jsonl", map(countdown.make_problem, range(300)))
    small = [f"data.train={rows}", f"model.name={models()}", "rollout.max_new_tokens=4", "system.engine=transformers"]
    small += ["max_steps=5", "prompts_per_step=2", f"output_dir={tmp_path / 'run'}"]
    status, _, err = quick_cli("run", ROOT / "examples/countdown.yaml", *small)
    assert (status, err.count("for 5 steps no group has been kept")) == (1, 1), err
    assert sum(row["verifier_faults"] for row in read_rows(tmp_path / "run/metrics.jsonl")) == 0
