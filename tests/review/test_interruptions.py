"""`package` and `review` beside another command, under a signal, and in an ASCII locale."""

import json
import os
import signal
import tempfile

import pytest

from reasoning_grpo.errors import BadInput
from reasoning_grpo.tools.review.packages import archive
from reasoning_grpo.tools.review.packages.archive import files_to_package, write_package
from tests.processes import command
from tests.review.conftest import RESULTS, STORED, pack
from tests.tampering import declare


@pytest.mark.slow
def test_of_two_commands_with_one_output_the_first_to_finish_wins(stored, tmp_path, monkeypatch):
    root, output = stored("release 2"), tmp_path / "out/a.tar.gz"
    output.parent.mkdir()
    contents, write_archive = files_to_package(root), archive._write_archive

    def overtaken(root, contents, file):
        monkeypatch.setattr(archive, "_write_archive", write_archive)
        write_package(root, contents, output)
        file.write(b"the slower command's")

    monkeypatch.setattr(archive, "_write_archive", overtaken)
    with pytest.raises(BadInput, match="meanwhile"):
        write_package(root, contents, output)
    assert [path.read_bytes() for path in output.parent.iterdir()] == [pack(root).read_bytes()]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_leaves_no_temporary_file(cli, stored, tmp_path, monkeypatch, request, number):
    root, scratch = stored("release 2"), tmp_path / "scratch"
    scratch.mkdir()
    before = signal.signal(number, signal.SIG_DFL)  # the tests may run under nohup
    request.addfinalizer(lambda: signal.signal(number, before))
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))

    def interrupt(*_):
        assert list(scratch.iterdir())
        signal.raise_signal(number)

    monkeypatch.setattr("reasoning_grpo.tools.review.round.review_path", interrupt)
    monkeypatch.setattr(archive, "_add", interrupt)
    for arguments in (
        ["review", STORED / "release_3/package.tar.gz", "-o", scratch / "site"],
        ["package", root, "-o", scratch / "a.tar.gz"],
    ):
        status, _, err = cli(*arguments)
        assert (status, f"Stopped by {number.name}" in err, list(scratch.iterdir())) == (3, True, []), err


@pytest.mark.slow
@pytest.mark.parametrize(
    "variables", [{"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}, {"PYTHONIOENCODING": "ascii"}]
)
def test_an_ascii_locale_takes_any_text_and_file_name(stored, variables):
    root = stored("release 2")
    for run in (root / RESULTS).glob("run_*"):
        declare(run, "submission_org", "Zürich")
    description = root / "systems/cpu.json"
    description.write_text(json.dumps(json.loads(description.read_text()) | {"submitter": "Zürich"}))
    process = command("review", pack(root), env=os.environ | variables, encoding="utf-8")
    assert (process.returncode, "/Zürich/" in process.stdout) == (0, True), process.stderr
