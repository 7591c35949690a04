import gzip
import io
import tarfile
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reasoning_grpo.errors import BadInput, HostFault
from reasoning_grpo.tools.review.packages import unpacking
from reasoning_grpo.tools.review.packages.unpacking import unpacked


def member(name, content=b"text", **fields):
    entry = tarfile.TarInfo(name)
    entry.size = len(content)
    for field, value in fields.items():
        setattr(entry, field, value)
    return entry, io.BytesIO(content)


def archive_of(folder, *members):
    with tarfile.open(path := folder / "package.tar.gz", "w:gz") as archive:
        for entry, content in members:
            archive.addfile(entry, content)
    return path


def files_in(archive):
    with unpacked(archive) as folder:
        files = [path for path in folder.rglob("*") if path.is_file()]
        assert not any(path.stat().st_mode & 0o7111 for path in files)
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def test_plain_files_are_unpacked_without_their_modes(tmp_path):
    archive = archive_of(tmp_path, member("./org", b"", type=tarfile.DIRTYPE), member("org/a/run.sh", mode=0o4777))
    assert files_in(archive) == {"org/a/run.sh": b"text"}


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ([member("org/../../escaped")], "outside its folder"),
        ([member("org/link", b"", type=tarfile.SYMTYPE, linkname="..")], "link or a special file"),
        ([member("org/link", b"", type=tarfile.LNKTYPE, linkname="org/a")], "link or a special file"),
        ([member("org/pipe", b"", type=tarfile.FIFOTYPE)], "link or a special file"),
        ([member("org/a"), member("org/a")], "twice"),
        ([member("org/a"), member("org/a/b")], "twice"),
        ([member("a/" * 40 + "b")], "too long"),
        ([member("org/a", pax_headers={"comment": "x" * 2**21})], "header is over 16 KiB"),
        ([member("org/a", pax_headers={str(number): "" for number in range(40)})], "over 32 fields"),
        ([member("/".join(["a" * 250] * 20))], "too long"),
        ([member(f"org/{number}/" + "a/" * 29 + "a") for number in range(100)], "files and folders"),
        ([member("org", b"", type=tarfile.DIRTYPE)] * 3000, "files and folders"),
        ([member("org/zeros", bytes(2**24))], "over 100 times its size"),
    ],
)
def test_what_is_refused(tmp_path, members, message):
    with pytest.raises(BadInput, match=message):
        files_in(archive_of(tmp_path, *members))


@pytest.mark.slow
def test_a_large_global_header_is_refused_in_little_memory(tmp_path):
    fields = {f"{number:x}": "" for number in range(50_000)}
    with tarfile.open(path := tmp_path / "a.tar.gz", "w:gz", pax_headers=fields) as archive:
        for number in range(100):
            archive.addfile(*member(f"org/{number}"))
    tracemalloc.start()
    try:
        with pytest.raises(BadInput, match="header"):
            files_in(path)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_nothing_is_written_of_an_archive_that_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(unpacking, "_write", lambda *_: pytest.fail("It was written."))
    with pytest.raises(BadInput, match="outside its folder"):
        files_in(archive_of(tmp_path, member("org/a"), member(str(tmp_path / "escaped"))))


def test_only_an_inflated_archive_is_blamed_for_a_lack_of_memory_or_room(tmp_path, monkeypatch):
    usual = archive_of(tmp_path, member("org/a")).rename(tmp_path / "usual.tar.gz")
    inflated = archive_of(tmp_path, member("org/zeros", bytes(2**20)))
    for archive, error in ((usual, MemoryError), (inflated, BadInput)):
        with pytest.raises(error), unpacked(archive):
            raise MemoryError
    monkeypatch.setattr(unpacking, "SPARE_DISK_BYTES", 2**60)
    with pytest.raises(HostFault, match="TMPDIR"):
        files_in(usual)
    with pytest.raises(BadInput, match="no room for that"):
        files_in(inflated)


@settings(max_examples=60)
@given(st.data())
def test_a_damaged_archive_is_refused_or_gives_the_same_files(tmp_path, data):
    archive = archive_of(tmp_path, member("org/a", bytes(range(256))), member("org/b"))
    honest, content = files_in(archive), bytearray(gzip.compress(gzip.decompress(archive.read_bytes()), mtime=0))
    place = data.draw(st.integers(0, len(content) - 1))
    content[place] ^= data.draw(st.integers(1, 255))
    archive.write_bytes(data.draw(st.sampled_from([content, content[:place]])))
    try:
        found = files_in(archive)
    except BadInput:
        return
    assert found == honest
