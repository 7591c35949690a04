import os

import pytest

from reasoning_grpo.launch import inputs


@pytest.fixture
def evicted(tmp_path, monkeypatch):
    """The names of the files that the kernel was told to drop. The host's own control file is out of reach."""
    monkeypatch.setattr(inputs.os, "sync", lambda: None)
    monkeypatch.setattr(inputs, "DROP_CACHES", tmp_path / "absent" / "drop_caches")
    (tmp_path / "weights").write_bytes(b"w")
    names, advise = [], os.posix_fadvise

    def recorded(descriptor, start, length, advice):
        assert (start, length, advice) == (0, 0, os.POSIX_FADV_DONTNEED)
        names.append(os.readlink(f"/proc/self/fd/{descriptor}").rpartition("/")[2])  # noqa: PTH115
        advise(descriptor, start, length, advice)

    monkeypatch.setattr(os, "posix_fadvise", recorded)
    return names


def test_only_a_submission_clears_caches_unasked(tmp_path, evicted):
    assert (inputs.clear_caches([tmp_path], 1, is_required=False), evicted) == (None, [])
    assert (inputs.clear_caches([tmp_path], 2, is_required=True), evicted) == ("evict_inputs", ["weights"])


def test_without_root_the_inputs_are_evicted_in_place_of_a_flush(tmp_path, evicted, monkeypatch, capsys):
    monkeypatch.setenv("CLEAR_CACHES", "1")
    assert (inputs.clear_caches([tmp_path], 1, is_required=False), evicted) == ("evict_inputs", ["weights"])
    assert "needs root" in capsys.readouterr().err
    inputs.DROP_CACHES.parent.mkdir()
    assert inputs.clear_caches([tmp_path], 1, is_required=False) == "drop_caches"
    assert inputs.DROP_CACHES.read_text() == "3"


def test_a_system_that_cannot_evict_does_not_claim_it(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "posix_fadvise")
    assert inputs.clear_caches([tmp_path], 1, is_required=True) is None
