"""A fault of the reviewer's machine stops a round and leaves the site. A package's own fault does not."""

import errno
import os
import tempfile

import pytest

from reasoning_grpo.errors import BadInput, HostFault, OutOfMemory, RunFailed, error_from_json, error_to_json
from reasoning_grpo.launch.rank import _explained
from reasoning_grpo.output.log import read_log
from reasoning_grpo.tools.findings import CheckResult, Finding
from reasoning_grpo.tools.review import host_faults
from tests.review.conftest import RESULTS, STORED
from tests.tampering import declare

PACKAGE = STORED / "release_3/package.tar.gz"
REVIEW = "reasoning_grpo.tools.review.round.review_path"


def os_error(number, *filename):
    return OSError(number, os.strerror(number), *filename)


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


def from_a_rank(error):
    return error_from_json(error_to_json(_explained("Rank 0", error)))


@pytest.fixture
def stops(cli, tmp_path):
    """Return a function that reviews a round into an earlier site, and tells whether the round stopped."""
    (broken := tmp_path / "broken.tar.gz").write_text("no archive")
    site = tmp_path / "site"
    assert cli("review", broken, "-o", site)[0] == 1

    def run(package=PACKAGE, *options):
        before = {path: path.read_bytes() for path in site.iterdir()}
        status, _, err = cli("review", package, "-o", site, *options)
        assert (status >= 2) == ({path: path.read_bytes() for path in site.iterdir()} == before), err
        return status >= 2

    return run


@pytest.mark.parametrize(
    ("place", "error"),
    [
        ("reasoning_grpo.tools.review.packages.unpacking._write", os_error(errno.ENOSPC)),
        ("reasoning_grpo.tools.report.site.write_whole", os_error(errno.EDQUOT)),  # the last file of the site
        (REVIEW, os_error(errno.EMFILE)),
        (REVIEW, os_error(errno.EIO)),
        (REVIEW, ModuleNotFoundError("No scipy", name="scipy")),
        (REVIEW, from_a_rank(os_error(errno.ENOSPC))),
    ],
)
def test_a_fault_of_the_machine_stops_the_round(stops, monkeypatch, place, error):
    monkeypatch.setattr(place, raising(error))
    assert stops()


@pytest.mark.parametrize(
    "error",
    [
        os_error(errno.EACCES, "/a/path/from/a/log"),
        os_error(errno.ENAMETOOLONG, "x"),
        RunFailed("No space left on device"),
        from_a_rank(IndexError("a token that the model lacks")),
        MemoryError(),
    ],
)
def test_an_error_that_a_package_can_provoke_does_not(stops, monkeypatch, error):
    monkeypatch.setattr(REVIEW, raising(error))
    assert not stops()


def test_a_lack_of_memory_stops_it_if_little_is_free(stops, monkeypatch):
    monkeypatch.setattr(REVIEW, raising(MemoryError()))
    monkeypatch.setattr(host_faults, "MIN_MEMORY_BYTES", 2**60)
    monkeypatch.setattr(host_faults, "MAX_MEMORY_BYTES", 2**60)
    assert stops()


def test_a_single_review_that_lacks_memory_ends_without_a_traceback(cli, monkeypatch):
    monkeypatch.setattr(REVIEW, raising(MemoryError()))
    status, _, err = cli("review", PACKAGE)
    assert (status, "Memory ran out" in err) == (3, True)


def test_an_unusable_temporary_folder_or_system_stops_it(stops, monkeypatch, tmp_path):
    assert stops(PACKAGE, "--replay", "system.engine_options.key=env:NOT_SET_ANYWHERE")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "deleted"))
    assert stops()


def test_a_file_that_the_reviewer_may_not_read_stops_it(stops, stored, monkeypatch):
    root, access = stored("release 3 package"), os.access
    # The tests may run as root, who can read anything.
    monkeypatch.setattr(os, "access", lambda path, *mode: "config.yaml" not in str(path) and access(path, *mode))
    assert stops(root)


def test_only_a_sound_closed_run_may_stop_it_for_its_model_or_its_memory(stored, monkeypatch):
    run = stored("release 2") / RESULTS / "run_0"
    passed, failed = CheckResult(run, []), CheckResult(run, [Finding("records", "")])
    monkeypatch.setattr(host_faults, "fetch_model", raising(BadInput("There is no network.")))
    errors = (from_a_rank(MemoryError()), BadInput("It is missing."))
    assert isinstance(errors[0], OutOfMemory)
    for error in errors:
        with pytest.raises(HostFault):
            host_faults.require_means_to_replay(read_log(run), passed, error)
        host_faults.require_means_to_replay(read_log(run), failed, error)
    declare(run, "submission_division", "open")
    for error in errors:
        host_faults.require_means_to_replay(read_log(run), passed, error)
