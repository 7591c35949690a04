"""`report` on results of `bench`."""

import csv
import json
import shutil
import time
from xml.etree import ElementTree

import pytest

from tests.conftest import ranks_in_this_process
from tests.processes import ROOT
from tests.report.test_page import ATTACK, assert_nothing_is_clipped, texts

STORED = ROOT / "tests/stored/release_2/bench.json"


@pytest.fixture(scope="module")
def measured(job, benchmark_file, tmp_path_factory):
    from reasoning_grpo.commands.bench import bench
    from reasoning_grpo.config import load_config
    from reasoning_grpo.launch.nodes import Node

    folder = tmp_path_factory.mktemp("bench")
    with ranks_in_this_process(job), pytest.MonkeyPatch.context() as patch:
        patch.setenv("REASONING_GRPO_POWER", "echo 100")
        bench(load_config(str(benchmark_file), [f"output_dir={folder}"]), 2, False, Node(), False)
    return json.loads((folder / "bench.json").read_text())


@pytest.fixture
def result(measured, tmp_path):
    """A copy of a real result, edited to stand for another system."""

    def save(name, keys=None, **fields):
        (tmp_path / name).mkdir()
        edited = measured | fields | {"config": measured["config"] | (keys or {})}
        (tmp_path / name / "bench.json").write_text(json.dumps(edited))
        return tmp_path / name

    return save


@pytest.fixture
def report(cli, tmp_path):
    def make(*arguments):
        status, out, err = cli("report", *arguments, "-o", tmp_path / "page.html", "--json")
        assert status == 0, err
        return json.loads(out)

    return make


@pytest.mark.slow
def test_the_figures_by_hand(report, result, measured, tmp_path):
    slow = result("slow", step_seconds=4.0, tokens_per_second_per_device=100.0)
    fast = result("fast", {"system.compile": True}, step_seconds=1.0, tokens_per_second_per_device=400.0)
    first, second = report(slow, fast, "--price=3.6", "--price=7.2")["systems"]
    assert [system["relative_speed"] for system in (first, second)] == [1, 4]
    assert [system["cost_per_million_tokens"] for system in (first, second)] == pytest.approx([10, 5])
    assert {key: value for key, value in second.items() if key.startswith("system.")} == {"system.compile": "true"}
    assert "<h1>2: fast is fastest, at 4.00× the speed of 1: slow" in (tmp_path / "page.html").read_text()
    rows = list(csv.DictReader((tmp_path / "page.csv").open()))
    assert [(row["system"], float(row["step_seconds"])) for row in rows] == [("1: slow", 4), ("2: fast", 1)]
    assert float(rows[0]["step_seconds_deviation"]) == measured["spread"]["step_seconds"]["deviation"]


def test_bench_counts_prompts_and_joules(measured):
    assert measured["joules_per_step"] >= 100 * measured["step_seconds"] > 0
    assert measured["joules_per_token"] == measured["joules_per_step"] / measured["generated_tokens"]
    prompts = 4 * 16 * 64  # each group is complete after its first 16 candidates, of 64 tokens
    with_prompts = (measured["generated_tokens"] + prompts) / measured["step_seconds"]
    assert measured["tokens_with_prompts_per_second_per_device"] == pytest.approx(with_prompts)


def test_unlike_work_is_named_and_never_compared(report, result):
    longer = result("longer", {"bench.median_tokens": 5}, step_seconds=9.0)
    found = report(result("first", step_seconds=1.0), longer, result("alike", step_seconds=2.0), STORED)
    assert [(system["Work"][0], system["relative_speed"]) for system in found["systems"]] == [
        ("1", 1),
        ("2", 1),
        ("1", 0.5),
        ("3", 1),
    ]
    assert "bench.median_tokens is 5, not null" in found["notes"][0]
    assert "model is example/miniature" in found["notes"][1]


def test_the_last_releases_result_is_compared_with_the_same_work(report, result, tmp_path):
    stored = json.loads(STORED.read_text())
    work = {name: stored[name] for name in ("benchmark", "model", "seed", "generated_tokens", "trained_tokens")}
    found = report(STORED, result("now", step_seconds=stored["step_seconds"] / 2, **work))
    assert (found["notes"], found["systems"][1]["relative_speed"]) == ([], 2)
    (folder := tmp_path / "whole").mkdir()  # that release kept the keys beside the result
    shutil.copy(STORED, folder)
    shutil.copy(STORED.parent / "run/config.yaml", folder)
    assert report(folder, tmp_path / "now")["systems"][0]["rollout.max_lag"] == "1"


def test_scaling_is_drawn_for_one_system_alone(report, result):
    def sized(name, ranks, rate, **keys):
        return result(name, {"system.ranks": ranks} | keys, devices=ranks, tokens_per_second_per_device=rate)

    sizes = [sized("four", 4, 50.0), sized("one", 1, 100.0), sized("two", 2, 80.0)]
    others = [sized("tuned", 8, 99.0, **{"system.compile": True}), sized("grown", 2, 90.0, prompts_per_step=8)]
    assert report(*sizes, *others)["scaling"] == {
        "2: one, on the same work": {"1": 1, "2": 0.8, "4": 0.5},
        "2: one, on a batch that grows with it": {"1": 1, "2": 0.9},
    }


def test_bad_input_writes_nothing(cli, result, tmp_path):
    good, page = result("good"), tmp_path / "page.html"
    (tmp_path / "cut.json").write_text('{"format_version": 1, "bench')
    (tmp_path / "mine.csv").write_text("mine")
    for arguments, message in [
        ([good, tmp_path], "holds no bench.json"),
        ([tmp_path / "cut.json"], "is not a result of `bench`"),
        ([result("newer", format_version=2)], "format_version 2"),
        ([result("odd", step_seconds="soon")], "step_seconds"),
        ([good, "--price=0"], "--price must be above 0"),
        ([good, "--price=1", "--price=2"], "once for each of the 1"),
        ([good] * 21, "at most 20"),
        ([good, "-o", tmp_path / "mine.html"], "would overwrite"),
    ]:
        status, _, err = cli("report", "-o", page, *arguments)
        assert (status, message in err, page.exists()) == (2, True, False), err


@pytest.mark.browser
def test_in_a_browser(cli, browser, result, tmp_path):
    named = result("a", {"submission.platform": ATTACK, "system.engine_options": {"a": ATTACK}}, device="=1+1\x1b[2J")
    larger = result("b", {"system.ranks": 2}, devices=2)
    status, out, _ = cli("report", named, result("c"), larger, "--price=2", "-o", tmp_path / "page.html")
    assert (status, "\x1b" in out, "with prompts counted" in out) == (0, False, True)
    browser.get((tmp_path / "page.html").as_uri())
    assert (texts(browser, "script, img"), len(texts(browser, "figure"))) == ([], 8)
    assert f"1: {ATTACK[:60]}" in texts(browser, "#figures th")
    assert_nothing_is_clipped(browser)

    browser.execute_cdp_cmd("Page.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(tmp_path)})
    browser.find_element("link text", "Save").click()
    saved, deadline = tmp_path / "step-time-by-phase-s.svg", time.monotonic() + 60
    while not (saved.exists() and saved.stat().st_size) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert "generation" in "".join(ElementTree.parse(saved).getroot().itertext())
