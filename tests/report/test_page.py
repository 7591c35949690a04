import json
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reasoning_grpo.output.log import read_log
from tests.tampering import rewrite, set_event

pytestmark = pytest.mark.slow


ATTACK = "</td></svg><script>document.title='ran'</script><img src=x> $x^$ {{ 7 * 7 }}"


def texts(browser, selector):
    return [element.text for element in browser.find_elements("css selector", selector)]


def assert_nothing_is_clipped(browser):
    """At the widths of a laptop and of a phone."""
    outside = """return [...document.querySelectorAll("figure > svg text")].filter(text => {
        const own = text.getBoundingClientRect(), chart = text.ownerSVGElement.getBoundingClientRect();
        return own.left < chart.left - 1 || own.right > chart.right + 1
            || own.top < chart.top - 1 || own.bottom > chart.bottom + 1;
    }).map(text => text.textContent)"""
    sideways = """return [...document.querySelectorAll(".scroll:not(:has(#figures))")]
        .filter(box => box.scrollWidth > box.clientWidth + 1).map(box => box.innerText.slice(0, 80))"""
    for width in (1280, 390):
        size = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)  # a window cannot be this narrow
        assert browser.execute_script(sideways) == []
        assert browser.execute_script(outside) == []
        assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")


@pytest.mark.browser
def test_one_run_in_a_browser(cli, browser, submission):
    run = submission / "run_0"
    rewrite(max((run / "evals").iterdir()), lambda answers: answers[0].update(completion=ATTACK))
    set_event(run / "result.txt", "submission_org", value=ATTACK)
    assert cli("report", run)[0] == 0
    browser.get((run / "report.html").as_uri())
    assert texts(browser, "h1") == [f"Reached the target in {read_log(run).seconds / 60:.2f} minutes"]
    assert all(word in texts(browser, "body > :first-child")[0] for word in ("PASSED", "provisional"))
    captions = [text.splitlines()[-1] for text in texts(browser, "figcaption")]
    assert {"Loss", "Gradient norm"} <= set(captions[:6])
    assert "Clip fraction" not in captions  # with one update per step, it is flat at zero
    assert all(word in texts(browser, "#verdict")[0] for word in ("Model:", "1 × cpu"))
    assert len(texts(browser, ".early-and-late")) == 3
    assert {text[0] for text in texts(browser, "#group td:nth-child(2)")[:4]} == {"+", "-"}
    assert all(chart.size["width"] > 250 for chart in browser.find_elements("css selector", "figure > svg"))
    assert ATTACK in texts(browser, ".answers td")
    assert texts(browser, "script, img, link") == []
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert browser.get_log("browser") == []
    assert_nothing_is_clipped(browser)


@pytest.mark.browser
def test_systems_are_compared_in_a_browser(cli, browser, submission, tmp_path):
    other = shutil.copytree(submission, submission.parents[1] / "other" / "sevens")
    set_event(other / "result_0.txt", "submission_platform", value=ATTACK)
    out = cli("report", "--json", submission.parents[2], "-o", tmp_path / "page.html")[1]
    assert json.loads(out)["passed"] is False
    browser.get((tmp_path / "page.html").as_uri())
    assert texts(browser, "h1") == ["6 of 6 runs reached the target"]
    assert texts(browser, "#scores td:last-child") == ["passed", "failed"]
    assert texts(browser, "#scores td:first-child") == ["1", "–"]
    assert ATTACK in texts(browser, "#scores td")
    assert texts(browser, "script, img") == []
    assert_nothing_is_clipped(browser)


def test_only_a_report_is_overwritten(cli, submission, tmp_path):
    (tmp_path / "mine.html").write_text("mine")
    status, _, err = cli("report", submission, "-o", tmp_path / "mine.html")
    assert (status, "not overwritten" in err, (tmp_path / "mine.html").read_text()) == (2, True, "mine")
    assert "does not exist" in cli("report", submission, "-o", tmp_path / "no" / "page.html")[2]
    assert cli("report", tmp_path / "mine.html", "-o", tmp_path / "page.html")[0] == 1


ODD = st.sampled_from([None, True, -1, 0, 1e300, 10**400, float("nan"), "", "\ud800", [], {}, [[1]], {"reward": "x"}])
KEYS = ["eval_accuracy", "tracked_stats", "run_stop", "run_start", "seed", "global_batch_size", "eval_samples"]
KEYS += ["target_accuracy", "submission_benchmark", "submission_division", "submission_platform", "max_steps"]


@settings(max_examples=8)
@given(st.lists(st.tuples(st.sampled_from(KEYS), st.sampled_from(["value", "step", "samples_count"]), ODD), min_size=1))
def test_no_logged_value_crashes_a_command(cli, submission, tmp_path, edits):
    shutil.copy(submission / "run_0" / "result.txt", submission / "result_0.txt")
    for key, field, value in edits:
        set_event(submission / "result_0.txt", key, **{field: value})
    for command in (["check"], ["audit"], ["score"], ["report", "-o", tmp_path / "page.html"]):
        assert cli(*command, submission if command != ["audit"] else submission / "result_0.txt")[0] in (0, 1)
