"""The table of several submissions."""

import csv
import json
import math
import shutil
from functools import partial

import pytest

from reasoning_grpo.output.log import read_log
from reasoning_grpo.tools.review.run_sets import median_window
from tests.review.conftest import entry, slow_down
from tests.tampering import rewrite, set_event


def test_the_scored_runs_are_those_in_a_row_nearest_the_median():
    assert median_window([1, 2, 3, 4, 5], 3) == slice(1, 4)
    assert median_window([1, 2, 3, 4], 3) == slice(1, 4)
    assert median_window([math.inf, math.inf, 5, 1, 2], 3) == slice(1, 4)


def rival(submission, name, org, minutes):
    """The same runs by another submitter, with these times."""
    folder = shutil.copytree(
        submission, submission.parents[1] / name / "sevens", ignore=shutil.ignore_patterns("run_*")
    )
    systems = submission.parents[2] / "systems"
    fields = json.loads((systems / "unnamed.json").read_text())
    (systems / f"{name}.json").write_text(json.dumps(fields | {"submitter": org}))
    for number, time in enumerate(minutes):
        log = folder / f"result_{number}.txt"
        rewrite(log, partial(slow_down, 60_000 * time - round(1000 * read_log(log).seconds)))
        set_event(log, "submission_platform", value=name)
        set_event(log, "submission_org", value=org)
    return folder


@pytest.mark.slow
def test_several_submissions_are_ranked_with_their_ties(cli, submission, tmp_path):
    rival(submission, "slow", '=HYPERLINK("x"), Inc', [40, 41, 42])
    rival(submission, "fast", "Acme\nGmbH", [10, 11, 12])
    rival(submission, "near", "Zürich AG", [11, 12, 13])
    (rival(submission, "picked", "Cheat", [1, 1, 1]) / "result_1.txt").unlink()
    shutil.rmtree(submission.parent)
    status, out, _ = cli("score", submission.parents[2], "--csv", table := tmp_path / "table.csv")
    rows = list(csv.DictReader(table.open(encoding="utf-8", newline="")))
    assert [(row["rank"], row["submitter"], row["system"], row["ties_with_above"]) for row in rows] == [
        ("1", "Acme\\nGmbH", "fast", "False"),
        ("2", "Zürich AG", "near", "True"),
        ("3", '\'=HYPERLINK("x"), Inc', "slow", "False"),
        ("", "Cheat", "picked", "False"),
    ]
    assert float(rows[0]["interval_low"]) < float(rows[0]["minutes"]) == 11 < float(rows[0]["interval_high"])
    assert (status, out.count("Score: none"), rows[3]["minutes"], rows[0]["accelerators"]) == (1, 1, "", "none (CPU)")
    assert out.splitlines()[-3].endswith("tie with 1")
    assert cli("score", submission.parents[2], "--csv", table)[0] == 1  # its own table may be replaced
    table.write_text("mine")
    assert ("not overwritten" in cli("score", submission.parents[2], "--csv", table)[2], table.read_text()) == (
        True,
        "mine",
    )
    assert "does not exist" in cli("score", submission.parents[2], "--csv", tmp_path / "no" / "table.csv")[2]


def test_other_work_is_not_ranked_against(cli, submission):
    for log in rival(submission, "open", "Acme", [1, 1, 1]).glob("result_*"):
        set_event(log, "submission_division", value="open")
    description = submission.parents[2] / "systems/open.json"
    description.write_text(description.read_text().replace('"closed"', '"open"'))
    assert [row["rank"] for row in json.loads(cli("score", "--json", submission.parents[2])[1])["ranking"]] == [1, 1]


@pytest.mark.slow
def test_a_result_that_fails_review_is_not_ranked_and_bare_logs_are_marked(cli, submission, tmp_path):
    roots = [tmp_path / name for name in ("honest", "stripped", "bare")]
    _, stripped, bare = (entry(submission, root, root.name, "x", [9 - 3 * n] * 3) for n, root in enumerate(roots))
    for folder in [*stripped.glob("run_*/evals"), *stripped.glob("run_*/rollouts"), *bare.glob("run_*")]:
        shutil.rmtree(folder)
    status, out, _ = cli("score", *roots, "--json")
    table = [(row["submitter"], row["rank"], row["minutes"], row["audited"]) for row in json.loads(out)["ranking"]]
    assert (status, table) == (1, [("honest", 1, 9, True), ("bare", None, 3, False), ("stripped", None, None, True)])
    status, out, _ = cli("score", roots[2])
    assert (status, "Score: 3.00" in out, "Records: not audited" in out) == (0, True, True)
    assert json.loads(cli("report", roots[1], "--json", "-o", tmp_path / "page.html")[1])["passed"] is False
    assert "Score:" not in (tmp_path / "page.html").read_text()
