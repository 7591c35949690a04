"""Submissions and packages from tests/stored, which need no training."""

import json
import shutil
import tarfile
from functools import partial

import pytest

from reasoning_grpo.output.log import read_log
from reasoning_grpo.tools.review.packages.archive import files_to_package, write_package
from tests.processes import ROOT
from tests.tampering import declare, fill_in, rewrite

STORED = ROOT / "tests/stored"
RESULTS = "results/cpu/tiny"


def unpack(archive, folder):
    with tarfile.open(archive) as opened:
        opened.extractall(folder, filter="data")
        return folder / opened.getnames()[0].partition("/")[0]


@pytest.fixture
def stored(tmp_path):
    """Return a function that puts a submission of the given kind into `tmp_path`, and returns its root."""

    def make(kind):
        if kind in ("release 3 package", "release 4 package"):
            return unpack(STORED / f"release_{kind.split()[1]}/package.tar.gz", tmp_path)
        if kind == "package":
            source = unpack(STORED / "release_3/package.tar.gz", tmp_path / "source")
            write_package(source, files_to_package(source), tmp_path / "package.tar.gz")
            return unpack(tmp_path / "package.tar.gz", tmp_path)
        return shutil.copytree(STORED / kind.replace(" ", "_") / "submission", tmp_path / "submission")

    return make


@pytest.fixture
def review(cli):
    """Return a function that reviews a path, and returns the tests' details by status and by test."""

    def run(*arguments, cli=cli):
        status, out, err = cli("review", *arguments, "--json")
        reply = json.loads(out.splitlines()[-1])
        assert (status, reply["passed"]) in ((0, True), (1, False)), err
        rows = {"passed": {}, "failed": {}, "skipped": {}}
        for row in reply["tests"]:
            rows[row["status"]].setdefault(row["test"], []).append(" ".join([row["detail"], *row["findings"]]))
        assert reply["passed"] == (not rows["failed"])
        return rows

    return run


def slow_down(delay_ms, events):
    keys = [event["key"] for event in events]
    for event in events[keys.index("run_start") + 1 :]:
        event["time_ms"] += delay_ms


def entry(submission, root, org, system, minutes):
    """Copy the `submission` fixture's result into `root`, as another submitter's with these times."""
    results, source = root / "results" / system / "sevens", "benchmarks/sevens/implementations"
    shutil.copytree(submission, results)
    shutil.copytree(submission.parents[2] / source / "unnamed", root / source / system)
    fields = json.loads((submission.parents[2] / "systems/unnamed.json").read_text())
    (root / "systems").mkdir(exist_ok=True)
    (root / "systems" / f"{system}.json").write_text(json.dumps(fields | {"submitter": org, "system_name": system}))
    for number, time in enumerate(minutes):
        run = results / f"run_{number}"
        rewrite(run / "result.txt", partial(slow_down, 60_000 * time - round(1000 * read_log(run).seconds)))
        declare(run, "submission_platform", system)
        declare(run, "submission_org", org)
    fill_in(root)
    return results


def pack(root):
    """Archive a submission without reviewing it, as a forger would."""
    (archive := root.with_name(f"{root.name}.tar.gz")).unlink(missing_ok=True)
    write_package(root, files_to_package(root), archive)
    return archive
