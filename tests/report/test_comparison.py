"""A comparison's answer, and the times by phase, on stored logs and on numbers."""

import base64
import random
import shutil
from xml.etree import ElementTree

import pytest
from scipy import stats

from reasoning_grpo.output.log import read_log
from reasoning_grpo.tools.report.charts import Series, charts_of
from reasoning_grpo.tools.report.phases import phase_times
from reasoning_grpo.tools.report.rendering import render_all
from reasoning_grpo.tools.report.variants import compare_variants, difference, split_by_variant, variants_of
from reasoning_grpo.tools.review.run_sets import find_run_sets
from tests.processes import ROOT
from tests.tampering import rewrite, set_event

LOGS = [ROOT / f"rcp_logs/puzzle/gbs64/result_{number}.txt" for number in range(4)]


def variant(folder, objective, gains):
    """Copy stored logs as loose runs of another objective, with each one's accuracies raised by its gain."""
    for number, (source, gain) in enumerate(zip(LOGS, gains, strict=False)):

        def raise_accuracy(events, gain=gain):
            for event in events:
                if event["key"] == "eval_accuracy":
                    event["value"] += gain

        (folder / f"run_{number}").mkdir(parents=True)
        log = shutil.copy(source, folder / f"run_{number}/result.txt")
        rewrite(log, raise_accuracy)
        set_event(log, "loss.objective", value=objective)
    return folder


def compared(*paths):
    variants = variants_of(split_by_variant(find_run_sets(paths), paths))
    return variants, compare_variants(variants, scores=[])


@pytest.mark.parametrize(
    ("gains", "headline", "winner"),
    [
        ([0.05, 0.06, 0.04, 0.05], "new is better than old, by more than noise", "new"),
        ([-0.05, -0.06, -0.04, -0.05], "old is better than new, by more than noise", "old"),
        ([0.09, -0.06, 0.05, -0.04], "No clear winner: new leads old by 0.010 in accuracy, but that is within", None),
        ([0, 0, 0, 0], "No clear winner: old and new have the same mean accuracy", None),
        ([0.2], "No clear winner: new leads old", None),
    ],
)
def test_the_headline_gives_the_answer(tmp_path, gains, headline, winner):
    variants, comparison = compared(
        variant(tmp_path / "old", "clip", [0] * 4), variant(tmp_path / "new", "gspo", gains)
    )
    assert (variants[0].name, variants[0].keys) == ("old", ["loss.objective=clip"])
    assert (comparison.headline.startswith(headline), comparison.winner) == (True, winner), comparison.headline
    assert comparison.samples == 1280  # one run has later evaluations, which the others lack
    assert comparison.table[1][:2] == [
        f"seed {read_log(LOGS[0]).value('seed')}",
        f"{read_log(LOGS[0]).curve()[0].accuracy:.3f}",
    ]


def test_runs_are_told_apart_by_their_keys_or_by_their_folders(tmp_path):
    first, second = (variant(tmp_path / name / "runs", "clip", [0, 0]) for name in "ab")
    assert [(one.name, len(one.logs)) for one in compared(first, second)[0]] == [("a/runs", 2), ("b/runs", 2)]
    assert compared(*first.iterdir())[1] is None
    variant(tmp_path / "a/more", "gspo", [0, 0])
    assert [one.name for one in compared(tmp_path / "a")[0]] == ["more", "runs"]


def test_other_evaluation_problems_give_no_winner(tmp_path):
    old, new = variant(tmp_path / "old", "clip", [0]), variant(tmp_path / "new", "gspo", [0.2])
    set_event(new / "run_0/result.txt", "eval_data_sha256", value="0" * 64)
    assert compared(old, new)[1].headline == "These variants cannot be compared"


@pytest.mark.parametrize(("other_seeds", "pairs"), [(range(5), 5), (range(5, 9), 0)])
def test_the_interval_is_scipys(other_seeds, pairs):
    noise = random.Random(0)
    first, second = ({str(seed): noise.random() for seed in seeds} for seeds in (range(5), other_seeds))
    values = [*first.values()], [*second.values()]
    test = stats.ttest_rel(*values) if pairs else stats.ttest_ind(*values, equal_var=False)
    lead = difference(first, second, risk=0.05, resolution=1e-3)
    assert (lead.mean - lead.margin, lead.mean + lead.margin, lead.pairs) == pytest.approx(
        (*test.confidence_interval(), pairs)
    )


def test_two_equal_leads_of_one_problem_are_noise():
    assert not difference({"1": 0.6, "2": 0.7}, {"1": 0.5, "2": 0.6}, risk=0.05, resolution=0.1).is_more_than_noise


@pytest.mark.parametrize("path", LOGS)
def test_the_phases_add_up_to_the_time_on_the_clock(path):
    log = read_log(path)
    times, evaluations = phase_times(log), [step.value["evaluation_seconds"] for step in log.all("tracked_stats")]
    assert times.total == pytest.approx(log.seconds)
    assert 0 <= times.on_clock["other"] < 0.02 * log.seconds
    assert times.on_clock["evaluation"] == pytest.approx(sum(evaluations[:-1]), abs=0.05)
    assert times.off_clock == pytest.approx(evaluations[-1], abs=0.1)


def test_a_saved_chart_stands_alone():
    main, _ = charts_of([Series(read_log(LOGS[0]), "", "red", None, "run 3")], [0.65])
    (chart,) = render_all({"Accuracy against time": main["Accuracy against time"]}, "puzzle in <mine> \0")
    saved = ElementTree.fromstring(base64.b64decode(chart.link.partition(",")[2]))
    texts = {text.text.strip() for text in saved.iter("{http://www.w3.org/2000/svg}text")}
    assert {"Accuracy against time", "accuracy", "minutes", "run 3", "target 0.65", "start: reward of step 1"} <= texts
    assert any(text.startswith("puzzle in <mine>") for text in texts)
