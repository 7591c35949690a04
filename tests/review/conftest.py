"""Submissions and packages from tests/stored, which need no training."""

import json
import shutil
import tarfile

import pytest

from reasoning_grpo.tools.review.package import files_to_package, write_package
from tests.processes import ROOT

STORED = ROOT / "tests/stored"
RESULTS = "results/cpu/tiny"


def unpack(archive, folder):
    with tarfile.open(archive) as opened:
        opened.extractall(folder, filter="data")
    return folder / "submission"


@pytest.fixture
def stored(tmp_path):
    """Return a function that puts a submission of the given kind into `tmp_path`, and returns its root."""

    def make(kind):
        if kind == "release 3 package":
            return unpack(STORED / "release_3/package.tar.gz", tmp_path)
        if kind == "package":
            source = unpack(STORED / "release_3/package.tar.gz", tmp_path / "source")
            write_package(source, files_to_package(source), tmp_path / "package.tar.gz")
            root = unpack(tmp_path / "package.tar.gz", tmp_path)
            for path in root.rglob("*"):
                path.touch()  # as a copy would, so that only their contents tell that they were packaged
            return root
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
