"""The same runs are ranked only once."""

import json
import random
from dataclasses import replace

import pytest

from reasoning_grpo.config import load_config
from reasoning_grpo.output.log import read_log
from reasoning_grpo.tools.review.run_sets import RunSet
from reasoning_grpo.tools.review.scoring.ranking import ranked
from reasoning_grpo.tools.review.scoring.set_score import Score
from reasoning_grpo.tools.submit.submission import random_nonce
from tests.review.conftest import RESULTS, STORED, entry
from tests.review.test_round import forge, table

LOGS = [read_log(path) for path in sorted((STORED / "release_2/submission" / RESULTS).glob("result_*.txt"))]


def result(org, minutes, draw="a1", seeds=(1, 2, 3), division="closed", clock=lambda name: 1):
    """A result that passed review. `clock` gives the factor for each of its measured times."""

    def changed(event, seed):
        values = {"submission_org": org, "seed": seed, "seed_draw": draw, "submission_division": division}
        if event.key == "tracked_stats":
            times = {name: value * clock(name) for name, value in event.value.items() if name.endswith("_seconds")}
            values[event.key] = event.value | times
        return replace(event, value=values.get(event.key, event.value))

    logs = [replace(log, events=[changed(e, seed) for e in log.events]) for log, seed in zip(LOGS, seeds, strict=True)]
    return Score(RunSet(logs, None), [], minutes, is_audited=True)


def ranks(*scores):
    return {standing.submitter: standing.rank for _, standing in ranked(scores)}


def noise():
    generator = random.Random(0)
    return lambda name: generator.gauss(1, 0.001)


@pytest.mark.parametrize("changes", [{}, {"seeds": (7, 8, 1), "draw": "b2"}, {"division": "open"}, {"clock": noise()}])
def test_a_faster_copy_takes_no_rank(changes):
    copy = result("Copy", 1, **changes)
    assert ranks(result("First", 2), copy, result("Other", 3, "c3", (4, 5, 6))) == {
        "First": 1,
        "Other": 2,
        "Copy": None,
    }
    assert "First" in copy.unranked_because


def test_the_original_keeps_its_rank_when_its_copy_comes_first():
    draw = random_nonce(load_config("tiny", ["submission.org=Original", "submission.platform=cpu"]))
    assert ranks(result("Copy", 1, draw), result("Original", 2, draw)) == {"Original": 1, "Copy": None}


def test_a_result_without_a_rank_takes_none_away():
    bare, waiting = replace(result("Bare", 1), is_audited=False), replace(result("Waiting", 1), unranked_because="x")
    mixed, last = result("Mixed", 1, seeds=(1, 4, 5)), result("Last", 3, seeds=(4, 5, 6))
    found = ranks(bare, waiting, result("First", 2), mixed, last)
    assert found == {"First": 1, "Last": 2, "Bare": None, "Waiting": None, "Mixed": None}


@pytest.mark.parametrize(
    ("clock", "rank"),
    [(noise(), 2), (lambda name: 1, None), (lambda name: 0.37, None), (lambda name: 1 / len(name), None)],
)
def test_runs_of_a_chosen_seed_are_copies_only_if_they_share_their_times(clock, rank):
    chosen = {"draw": "seed=1", "division": "open"}
    assert ranks(result("First", 1, **chosen), result("Second", 2, clock=clock, **chosen))["Second"] == rank


@pytest.mark.slow
def test_the_site_names_a_copy_and_a_failed_one_costs_nothing(cli, submission, tmp_path):
    roots = [tmp_path / name for name in ("Forged", "Original", "Copy")]
    forged, _, _ = (
        entry(submission, root, root.name, "x", [time] * 3) for root, time in zip(roots, (1, 9, 5), strict=True)
    )
    forge(forged)
    cli("review", *roots, "-o", site := tmp_path / "site")
    rows = {row["submitter"]: (row["review"], row["rank"]) for row in table(site)}
    assert rows == {"Original": ("passed", "1"), "Copy": ("passed", ""), "Forged": ("failed", "")}
    assert "3 of its 3 runs are also those of Original" in (site / "index.html").read_text()
    assert [row["rank"] for row in json.loads(cli("score", *roots[1:], "--json")[1])["ranking"]] == [1, None]
