"""Deleting or renaming files or folders never turns a failing package into a passing one."""

import json
import random
import shutil
from contextlib import contextmanager
from itertools import combinations, product

import pytest

from reasoning_grpo.errors import BadInput
from reasoning_grpo.tools.review.confirmation import Options
from reasoning_grpo.tools.review.verdicts import review_results
from tests.review.conftest import RESULTS
from tests.tampering import rewrite, set_event

PACKAGES = ["package", "release 3 package"]
SUBMISSIONS = ["release 1", "release 2"]


def wrong_division(root):
    path = root / "systems/cpu.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"division": "open"}))


def caches_not_flushed(root):
    set_event(root / RESULTS / "result_1.txt", "cache_clear", value=False)


def logs_differ(root):
    rewrite(root / RESULTS / "run_2/result.txt", list.pop, alone=True)


def false_reward(root):
    rewrite(root / RESULTS / "run_0/rollouts/step_000001.jsonl", lambda groups: groups[0]["rewards"].append(1.0))


def changed_file(root):
    """Make a change that only the manifest shows."""
    (root / RESULTS / "run_1/memory.json").write_text("{}")


FAULTS = [wrong_division, caches_not_flushed, logs_differ, false_reward]


def passes(root):
    try:
        return all(result.passed for result in review_results(root, Options()))  # stops at the first failure
    except BadInput:  # no log is left
        return False


@contextmanager
def moved(path, destination):
    path.rename(destination)
    yield
    destination.rename(path)


def destinations(path, root):
    """List where a path may go. Outside the root, it is as good as deleted."""
    renamed = [path.with_name(name) for name in (f"{path.name}.old", f".{path.name}", path.name.replace("_", "_7", 1))]
    return [root.with_name("deleted"), *(new for new in [*renamed, root / path.name] if not new.exists())]


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*PACKAGES, *SUBMISSIONS])
def test_the_honest_one_passes(cli, stored, kind):
    root = stored(kind)
    assert [cli(command, root)[0] for command in ("review", "check", "score")] == [0, 0, 0]


@pytest.mark.slow
@pytest.mark.parametrize("fault", [*FAULTS, changed_file])
@pytest.mark.parametrize("kind", PACKAGES)
def test_no_file_or_folder_of_a_package_hides_a_fault(stored, kind, fault):
    root, noise = stored(kind), random.Random(fault.__name__)
    fault(root)
    assert not passes(root)
    paths = sorted(root.rglob("*"))
    # Each fault tries every part of the outline. They share out what lies inside the runs' folders.
    records = [path for path in paths if any(folder.match("run_*") for folder in path.parents)]
    skipped = set(records) - set(records[[*FAULTS, changed_file].index(fault) :: 5])
    if (kind, fault) == ("release 3 package", changed_file):  # only its manifest shows that it is a package
        skipped.add(root / "manifest.json")
    for path in (path for path in paths if path not in skipped):
        deleted, *renamed = destinations(path, root)
        for destination in (deleted, noise.choice(renamed)):
            with moved(path, destination):
                assert not passes(root), f"{path} -> {destination}"


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("kind", SUBMISSIONS)
def test_nor_of_a_submission_without_a_manifest(stored, kind, fault):
    root, noise = stored(kind), random.Random(fault.__name__)
    fault(root)
    assert not passes(root)
    faulty_run = root / RESULTS / {logs_differ: "run_2", false_reward: "run_0"}.get(fault, "run_1")
    outline = [
        path for path in sorted(root.rglob("*")) if not path.parent.match("run_*") and not path.match("run_*/*/*")
    ]
    for path in [
        *outline,
        faulty_run / "result.txt",
        faulty_run / "rollouts",
        faulty_run / "rollouts/step_000001.jsonl",
    ]:
        with moved(path, destination := noise.choice(destinations(path, root))):
            assert not passes(root), f"{path} -> {destination}"


# Each takes away one of the signs by which a package, or a submission, is recognized.
DISGUISES = {
    "no manifest": lambda root: (root / "manifest.json").unlink(missing_ok=True),
    "no systems": lambda root: shutil.rmtree(root / "systems"),
    "no result files": lambda root: [path.unlink() for path in root.glob("*/*/*/result_*.txt")],
    "results renamed": lambda root: (root / "results").rename(root / "outcomes"),
}


@pytest.mark.parametrize("kind", [*PACKAGES, *SUBMISSIONS])
def test_the_runs_cannot_pose_as_loose_ones(stored, tmp_path, kind):
    original = stored(kind)
    wrong_division(original)
    # Runs of the first release log no seed draw. With every other sign gone, nothing tells them from loose runs.
    most = 2 if kind == "release 1" else len(DISGUISES)
    for count in range(1, most + 1):
        for names in combinations(DISGUISES, count):
            root = shutil.copytree(original, tmp_path / ", ".join(names))
            for name in names:
                DISGUISES[name](root)
            assert not passes(root), names


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "disguise"),
    [case for case in product(PACKAGES, DISGUISES) if case != ("release 3 package", "no manifest")],
)
def test_every_verdict_on_a_package_includes_its_manifest(cli, stored, tmp_path, monkeypatch, kind, disguise):
    monkeypatch.setattr("reasoning_grpo.tools.report.page.render_all", lambda *_: [])
    root = stored(kind)
    DISGUISES[disguise](root)
    for command in ("check", "audit", "score"):
        status, out, _ = cli(command, root)
        assert (status, "error [manifest]" in out) == (1, True), out
    assert json.loads(cli("report", root, "--json", "-o", tmp_path / "page.html")[1])["passed"] is False
    assert cli("package", root, "-o", tmp_path / "again.tar.gz")[0] != 0


@pytest.mark.slow
def test_a_reviewer_may_look_at_one_run_of_a_package_and_report_on_it(cli, stored, monkeypatch):
    monkeypatch.setattr("reasoning_grpo.tools.report.page.render_all", lambda *_: [])
    root = stored("package")
    assert cli("report", root / RESULTS / "run_0")[0] == cli("review", root / RESULTS / "run_0")[0] == 0
    assert passes(root)
    (root / "notes.txt").touch()
    assert "notes.txt was added" in cli("review", root)[1]
