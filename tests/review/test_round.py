"""Several packages in, and a reviewed table and site out."""

import csv
import json
import shutil
from unittest import mock

import pytest

from reasoning_grpo.files import file_sha256
from tests.report.conftest import browser, chromium  # noqa: F401
from tests.report.test_page import ATTACK, assert_nothing_is_clipped, texts
from tests.review.conftest import STORED, entry, pack, unpack
from tests.tampering import declare, rewrite


def table(site):
    with (site / "results.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def forge(results):
    rewrite(max((results / "run_1/evals").iterdir()), lambda rows: rows[0].update(completion="3"))


@pytest.mark.slow
def test_each_result_gets_its_own_verdict(cli, submission, tmp_path):
    acme, beta, site = tmp_path / "acme", tmp_path / "beta", tmp_path / "out/site"
    entry(submission, acme, "Acme", "slow", [30, 31, 32])
    forge(entry(submission, acme, "Acme", "forged", [1, 1, 1]))
    entry(submission, beta, "=Beta", "fast", [10, 11, 12])
    entry(submission, beta, "=Beta", "edited", [2, 2, 2])
    folder = unpack(pack(beta), tmp_path / "unpacked")
    (folder / "results/edited/sevens/run_0/memory.json").unlink()
    (broken := tmp_path / "broken.tar.gz").write_bytes(b"not an archive")

    status, out, _ = cli("review", broken, pack(acme), folder, "-o", site)
    rows = table(site)
    assert (status, "2 of 5 results passed" in out) == (1, True), out
    assert [(row["submitter"], row["system"], row["review"], row["rank"], row["minutes"]) for row in rows] == [
        ("Acme", "slow", "passed", "1", "31.0"),
        ("'=Beta", "fast", "passed", "", "11.0"),  # the same runs
        ("Acme", "forged", "failed", "", ""),
        ("'=Beta", "edited", "failed", "", ""),
        ("", "", "failed", "", ""),
    ]
    for row, cause in zip(rows[2:], ("[grading]", "memory.json is missing", "is damaged"), strict=True):
        assert cause in row["reason"]
    assert rows[0]["verified"] == "manifest; rules; audit; source (this release's)"
    assert {path.name for path in site.iterdir()} == {"index.html", "results.csv", *(row["page"] for row in rows)}
    assert not any(text in path.read_text() for path in site.iterdir() for text in (str(tmp_path), "/review-"))

    (folder / "added.txt").touch()  # a fault of the package as a whole
    reply = json.loads(cli("review", folder, "-o", site, "--json")[1])
    assert [row["review"] for row in reply["results"]] == ["failed", "failed"]
    assert (reply["passed"], reply["tests"][0]["test"], len(list(site.iterdir()))) == (False, "manifest", 4)


@pytest.mark.slow
def test_deleting_a_failing_result_fails_the_rest_of_its_package(cli, submission, tmp_path):
    entry(submission, root := tmp_path / "acme", "Acme", "honest", [3, 3, 3])
    forge(entry(submission, root, "Acme", "forged", [1, 1, 1]))
    folder = unpack(pack(root), tmp_path / "unpacked")
    shutil.rmtree(folder / "results/forged")
    assert [
        row["review"] for row in json.loads(cli("review", folder, "-o", tmp_path / "site", "--json")[1])["results"]
    ] == ["failed"]


@pytest.mark.slow
def test_a_package_of_the_third_release_passes_and_a_loose_run_does_not(cli, tmp_path):
    run = STORED / "release_2/submission/results/cpu/tiny/run_0"
    assert cli("review", STORED / "release_3/package.tar.gz", run, "-o", tmp_path)[0] == 1
    package, loose = table(tmp_path)
    assert (package["review"], package["rank"], "no submission" in loose["reason"]) == ("passed", "1", True)


def test_bad_input_reviews_nothing(cli, tmp_path):
    package = STORED / "release_3/package.tar.gz"
    (tmp_path / "index.html").write_text("mine")
    for arguments, message in [
        ([package, "-o", tmp_path], "not overwritten"),
        ([package, "-o", tmp_path / "index.html/site"], "no folder that you can write to"),
        ([tmp_path, "-o", tmp_path / "site"], "inside a package"),
        ([package, package], "given twice"),
        ([package, tmp_path / "absent"], "does not exist"),
        ([package, "-o", tmp_path / "site", "--reward=absent:reward"], "cannot import"),
        (["system.ranks=2"], "nothing to review"),
    ]:
        status, _, err = cli("review", *arguments)
        assert (status, message in err, "Package 1" in err) == (2, True, False), err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.slow
def test_under_replay_an_unconfirmed_accuracy_waits_for_its_weights(quick_cli, made_submission, submission, tmp_path):
    site = tmp_path / "site"
    arguments = ["review", submission.parents[2], "--replay", "--steps=1", "-o", site]
    assert quick_cli(*arguments)[0] == 0
    (row,) = table(site)
    assert (row["review"], row["rank"], "waits for its passing weights" in row["reason"]) == ("passed", "", True)
    assert "On trust: accuracy, later training" in (site / "index.html").read_text()

    assert quick_cli(*arguments, "--weights", made_submission[0])[0] == 0
    (row,) = table(site)
    for text in ("weights (3 of 3 runs)", "replay (3 of ", "0 undecided; draws tested by seeds)", "accuracy (3 of 3"):
        assert text in row["verified"]
    assert row["rank"] == "1"
    assert "On trust: later training, origin of the weights, clock" in (site / "index.html").read_text()


@pytest.mark.browser
def test_a_result_explains_its_score_and_its_difference(cli, browser, submission, tmp_path):  # noqa: F811
    root = tmp_path / "acme"
    entry(submission, root, "Acme", "first", [12, 10, 11])
    for run in entry(submission, root, "Acme", "second", [10, 13, 14]).glob("run_*"):
        declare(run, "system.engine_sequences", 64)
    with mock.patch("reasoning_grpo.tools.review.scoring.ranking.unrank_copies"):  # both are the fixture's runs
        assert cli("review", archive := pack(root), "-o", tmp_path / "site")[0] == 0
    browser.get((tmp_path / "site/index.html").as_uri())
    assert texts(browser, ".keys") == ["system.engine_sequences=256", "system.engine_sequences=64"]
    assert all(words in texts(browser, ".used")[0] for words in ("thread", "engine transformers, trainer fsdp"))
    assert "unofficial" in texts(browser, "header")[0]
    assert_nothing_is_clipped(browser)

    browser.find_element("css selector", ".ranked a").click()
    assert texts(browser, "h1") == ["Rank 1, tied: 11.00 minutes to the target"]
    assert texts(browser, "#runs td:nth-child(3)") == ["dropped as slowest", "dropped as fastest", "counts"]
    assert texts(browser, "#arithmetic") == ["Score = (11.000) ÷ 1 run × scaling factor 1 = 11.00 minutes"]
    assert texts(browser, "#sha256") == [file_sha256(archive)]
    assert (len(texts(browser, "figure")), "--" in texts(browser, "body")[0]) == (4, False)
    assert_nothing_is_clipped(browser)


@pytest.mark.browser
def test_the_site_in_a_browser(cli, browser, submission, tmp_path):  # noqa: F811
    entry(submission, tmp_path / "a", ATTACK, "a-system-with-a-very-long-name-and-no-room-to-spare", [3, 3, 3])
    forge(entry(submission, tmp_path / "b", "Beta", "forged", [1, 1, 1]))
    cli("review", tmp_path / "a", tmp_path / "b", "-o", tmp_path / "site")
    browser.get((tmp_path / "site/index.html").as_uri())
    assert (texts(browser, ".ranked td:nth-child(2)"), texts(browser, ".failed td:first-child")) == ([ATTACK], ["Beta"])
    for _ in ("index", "result"):
        assert texts(browser, "script, img") == []
        assert_nothing_is_clipped(browser)
        browser.find_element("css selector", "td a, body > p a").click()
    assert browser.current_url.endswith("index.html")
