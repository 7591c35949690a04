"""What a package holds and requires: MLPerf's layout, the source, the token records and honest power files."""

import json
import shutil
import tarfile

import pytest
from mlperf_logging.compliance_checker.mlp_parser import parse_file
from mlperf_logging.result_summarizer import result_summarizer

from reasoning_grpo.output.folder import RunFolder
from reasoning_grpo.output.log import read_log
from reasoning_grpo.output.mllog import EventLog
from reasoning_grpo.output.source import source_sha256
from reasoning_grpo.tools.review.packages.implementation import source_files, source_folder
from reasoning_grpo.tools.review.rules.mlperf_checker import RULESET
from reasoning_grpo.tools.submit.conclusion import copy_power_logs, record_energy
from tests.review.conftest import entry, pack, unpack
from tests.tampering import fill_in, rewrite, set_event


@pytest.mark.slow
def test_every_file_is_shipped_or_named(cli, review, submission, tmp_path):
    results = entry(submission, root := tmp_path / "mine", "../Zürich AG", "x", [1, 1, 1])
    wanted = ["README.md", "benchmarks/sevens/implementations/x/README.md"]
    unwanted = [".git/config", "notes.txt", "results/x/sevens/run_0/rollouts/step_000999.jsonl"]
    for name in [*wanted, *unwanted]:
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text("Built in /home/alice.")
    shutil.copytree(results / "run_0", results / "run_0 (copy)")
    status, out, err = cli("package", root, "-o", archive := tmp_path / "a.tar.gz")
    assert status == 0, out + err
    with tarfile.open(archive) as opened:
        tops, shipped = zip(*(name.split("/", 1) for name in opened.getnames()), strict=True)
        assert opened.extractfile("Zürich_AG/README.md").read() == b"Built in ~."
    assert set(tops) == {"Zürich_AG"}
    assert {*wanted, "benchmarks/sevens/implementations/x/src/reasoning_grpo/loop.py"} <= set(shipped)
    named = tuple(line.removeprefix("Left out: ") for line in out.splitlines() if line.startswith("Left out: "))
    assert {".git/", *unwanted[1:], "results/x/sevens/run_0 (copy)/"} <= set(named)
    for name in (path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file()):
        assert (name in shipped) != name.startswith(named), name
    rows = review(archive)
    assert (rows["failed"], rows["passed"]["source"]) == ({}, ["that of this release"])
    assert "is an archive" in cli("check", archive)[2]


def test_a_package_is_one_organisations(cli, submission, tmp_path):
    entry(submission, root := submission.parents[2], "Another", "x", [1, 1, 1])
    assert "one organisation's" in cli("package", root, "-o", tmp_path / "a.tar.gz")[2]


@pytest.mark.slow
def test_a_package_needs_a_whole_description_and_token_records(cli, review, submission, tmp_path):
    root = submission.parents[2]
    status, out, _ = cli("package", root, "-o", tmp_path / "a.tar.gz")
    assert (status, "error [system]" in out) == (1, True)
    assert "[system]" in review(pack(root))["failed"]["layout"][0]
    shutil.rmtree(submission / "run_0/eval_tokens")
    (submission / "run_1/rollout_tokens/step_000001.safetensors").write_bytes(b"")
    shutil.copy(
        max(submission.glob("run_2/eval_tokens/*")), submission / "run_2/rollout_tokens/step_000001.safetensors"
    )
    status, out, _ = cli("package", fill_in(root), "-o", tmp_path / "a.tar.gz")
    assert (status, [f"run_{number} cannot be replayed" in out for number in range(3)]) == (1, [True] * 3)
    assert ("This record is missing. " in out, "8 GiB" in out) == (True, False)


@pytest.mark.slow
def test_the_source_must_be_the_logged_one_and_its_differences_are_listed(review, submission, tmp_path):
    folder, marker = source_folder(submission), tmp_path / "executed"
    (folder / "reasoning_grpo/loop.py").write_text(f"open({str(marker)!r}, 'w')")
    (folder / "acme_engine.py").touch()
    (folder / "reasoning_grpo/files.py").unlink()
    assert "[source]" in review(submission)["failed"]["source"][0]
    changed = source_sha256({name: path.read_bytes() for name, path in source_files(folder).items()})
    for log in submission.glob("result_*.txt"):
        set_event(log, "source_sha256", value=changed)
    (listed,) = review(submission)["passed"]["source"]
    for text in ("loop.py differs", "acme_engine.py is the submitter's own", "files.py of this release is not"):
        assert text in listed
    shutil.rmtree(folder.parents[3])
    assert ("[source]" in review(submission)["failed"]["source"][0], marker.exists()) == (True, False)


@pytest.mark.slow
def test_the_manifests_row_is_short(cli, submission, tmp_path, monkeypatch):
    root = unpack(pack(fill_in(submission.parents[2])), tmp_path / "reviewer")
    (root / "results/unnamed/sevens/run_1/memory.json").unlink()
    monkeypatch.chdir(root.parent)
    row = " ".join(cli("review", root.name)[1].splitlines()[0].split())
    assert row == "failed manifest reference: error [manifest] results/unnamed/sevens/run_1/memory.json is missing."


@pytest.fixture
def metered(submission):
    """The submission, with the power files that a meter of 100, 200 and 300 W would have left, and one switch."""
    logs = [read_log(submission / f"result_{number}.txt") for number in range(3)]
    for number, log in enumerate(logs):
        run = RunFolder(submission / f"run_{number}")
        times = range(int(log.first("run_start").time_ms) - 100, int(log.first("run_stop").time_ms) + 200, 100)
        readings = [{"time_ms": time, "watts": 100 * (number + 1) + time % 7, "source": "node"} for time in times]
        run.power(0).parent.mkdir()
        run.power(0).write_text("".join(json.dumps(reading) + "\n" for reading in readings))
        record_energy(log, run)
    copy_power_logs(logs)
    for folder in submission.glob("power/*"):
        EventLog(folder / "sw_0.txt").point("conversion_eff", 0.9)
        EventLog(folder / "sw_0.txt").point("interconnect_power_est", 50)
    return submission


@pytest.mark.slow
def test_our_time_and_energy_follow_the_summarizers_arithmetic(cli, metered, tmp_path, monkeypatch):
    (metered / "scaling.json").write_text('{"scaling_factor": 1.25}')
    root = unpack(pack(fill_in(metered.parents[2])), tmp_path / "reviewer")
    (score,) = json.loads(cli("score", root, "--json")[1])["scores"]
    # The summarizer itself cannot read our packages: it looks for MLPerf's own rules under the benchmark's name.
    monkeypatch.setattr(result_summarizer, "_read_result_file", lambda path, *_: parse_file(path, RULESET)[0])
    theirs = result_summarizer._compute_strong_score_standalone(
        "sevens", "unnamed", True, str(root / "results/unnamed/sevens"), "training", RULESET
    )
    assert (score["minutes"], score["joules"], score["rcp_scale"]) == pytest.approx(theirs)
    assert theirs[2] == 1.25


def lower_readings(path):
    rewrite(path, lambda events: [event.update(value=1) for event in events if event["key"] == "power_reading"])


@pytest.mark.parametrize(
    "forge",
    [
        lambda results: lower_readings(results / "power/result_1/node_0.txt"),
        lambda results: lower_readings(results / "run_1/power/node_0.txt"),
        lambda results: set_event(results / "power/result_1/node_0.txt", "conversion_eff", value=0.5),
        lambda results: set_event(results / "power/result_1/sw_0.txt", "interconnect_power_est", value=-50),
        lambda results: set_event(results / "power/result_1/sw_0.txt", "interconnect_power_est", value=1),
        lambda results: (results / "power/result_0/sw_0.txt").unlink(),
        lambda results: shutil.copy(results / "power/result_2/sw_0.txt", results / "power/result_2/sw_1.txt"),
        lambda results: shutil.rmtree(results / "run_1/power"),
        lambda results: shutil.rmtree(results / "power/result_1"),
        lambda results: (results / "run_1/energy.json").write_text('{"joules": 1, "joules_to_target": 1}'),
    ],
)
def test_power_files_must_agree_with_the_readings(review, metered, forge):
    forge(metered)
    assert set(review(metered)["failed"]) == {"power", "score"}


def test_a_scaling_file_cannot_improve_a_score(cli, submission):
    (submission / "scaling.json").write_text('{"scaling_factor": 0.5}')
    status, out, _ = cli("score", submission)
    assert (status, "error [scaling]" in out) == (1, True)
