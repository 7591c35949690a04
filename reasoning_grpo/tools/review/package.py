"""`package`: one archive to hand in. The same files give the same bytes."""

import gzip
import io
import os
import re
import tarfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from reasoning_grpo.errors import BadInput
from reasoning_grpo.files import file_sha256
from reasoning_grpo.tools.review import manifest, review
from reasoning_grpo.tools.review.manifest import submitted_files
from reasoning_grpo.tools.review.run_sets import find_run_sets

TOP = "submission"  # the archive's one folder
SECRET_NAME = re.compile(r"(?:^|_)(?:TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?|(?:API|ACCESS|PRIVATE)_?KEY)(?:_|$)")
SHORTEST_SECRET = 8


def package(root: Path, output: Path | None) -> int:
    output = output or Path(f"{root.resolve().name}.tar.gz")
    if output.exists() or not output.name.endswith((".tar.gz", ".tgz")) or not output.parent.is_dir():
        raise BadInput(f"--output: {output} exists already, or is no .tar.gz file in a folder. Choose a new file.")
    if any(runs.submission != root.resolve() for runs in find_run_sets([root])):
        raise BadInput(f"{root} is not the root of one submission.", "Give the output_dir of `run --runs`.")
    files = submitted_files(root)
    _require_nothing_private(root, files)
    results = review.review_results(root, review.Options())
    print(review.describe(results))
    if not all(result.passed for result in results):
        print("No package was written.")
        return 1
    unfinished = output.with_name(f".{output.name}.unfinished")
    try:
        with unfinished.open("wb") as file:
            _write_archive(root, files, file)
        unfinished.replace(output)
    finally:
        unfinished.unlink(missing_ok=True)
    print(f"Wrote {output}, with {len(files)} files. Its SHA-256 is {file_sha256(output)}.")
    return 0


def _require_nothing_private(root: Path, files: Sequence[Path]) -> None:
    """A secret can reach a log through a config key, such as an engine's option."""
    secrets = {
        name: os.fsencode(value)
        for name, value in os.environ.items()
        if SECRET_NAME.search(name.upper()) and len(value) >= SHORTEST_SECRET
    }
    for path in files:
        if not path.resolve().is_relative_to(root.resolve()):
            raise BadInput(f"{path} is a link to a file outside the submission.", "Put a copy in its place.")
        content = path.read_bytes() if secrets else b""
        if found := [name for name, value in secrets.items() if value in content]:
            raise BadInput(
                f"{path} holds the value of {found[0]}, which may be a secret.",
                "If it is, make the runs again with the secret in the environment alone. If not, unset the variable.",
            )


def _write_archive(root: Path, files: Sequence[Path], destination: IO[bytes]) -> None:
    names = {path.relative_to(root).as_posix(): path for path in files}
    hashes = {name: file_sha256(path) for name, path in names.items()}
    listing = manifest.Manifest(format_version=1, files=hashes).model_dump_json(indent=1).encode() + b"\n"
    with (
        gzip.GzipFile("", "wb", compresslevel=6, fileobj=destination, mtime=0) as compressed,
        tarfile.open(fileobj=compressed, mode="w", format=tarfile.PAX_FORMAT) as archive,
    ):
        archive.addfile(_entry(manifest.NAME, len(listing)), io.BytesIO(listing))
        for name, path in names.items():
            with path.open("rb") as file:
                archive.addfile(_entry(name, path.stat().st_size), file)


def _entry(name: str, size: int) -> tarfile.TarInfo:
    """With no time, owner or mode of this host."""
    entry = tarfile.TarInfo(f"{TOP}/{name}")
    entry.size = size
    return entry
