"""Write the archive of a submission. The same files give the same bytes, and reveal no secret or home folder."""

import hashlib
import io
import json
import os
import re
import tarfile
import uuid
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import yaml
from isal import igzip_threaded

from reasoning_grpo.config.schema import KEYS
from reasoning_grpo.data import prepared
from reasoning_grpo.errors import BadInput
from reasoning_grpo.files import without_home
from reasoning_grpo.output.folder import RunFolder
from reasoning_grpo.output.log import MARK, Log
from reasoning_grpo.output.source import own_source
from reasoning_grpo.tools.display import with_progress
from reasoning_grpo.tools.review.audit.power import power_folder
from reasoning_grpo.tools.review.audit.run_audit import logged_attempts
from reasoning_grpo.tools.review.packages import manifest
from reasoning_grpo.tools.review.packages.implementation import checkout_files, source_files, source_folder
from reasoning_grpo.tools.review.packages.privacy import (
    REPEAT_THE_RUNS,
    require_no_home,
    require_no_recorded_secret,
    require_no_secret,
    require_no_variable,
    values_without_home,
)
from reasoning_grpo.tools.review.run_sets import SCALING_FILE, RunSet, find_run_sets, interrupted_attempts, records_of

MAX_NAME_LENGTH = 60
# Files of these kinds describe a run. The others hold problems, completions and numbers, and are archived untouched.
DESCRIPTIVE = (".txt", ".yaml", ".json", ".md", ".sh")
PROMPT_EVENTS = [key.log_name for name, key in KEYS.items() if name.startswith("prompt.")]


@dataclass(frozen=True)
class Contents:
    top: str  # the archive's only top-level folder, named after the organisation
    files: list[Path]
    verbatim: set[Path]  # those among them that are known by their hashes, so that they are never rewritten
    left_out: list[Path]  # a folder stands for everything in it


def package_contents(root: Path, with_weights: bool = False) -> Contents:
    sets = find_run_sets([root])
    if any(runs.submission != root.resolve() for runs in sets):
        raise BadInput(f"{root} is not the root of one submission.", "Give the output_dir of `run --runs`.")
    files = {*root.glob("README*"), *source_files(root / "benchmarks").values()}
    verbatim: set[Path] = set()
    for runs in sets:
        assert runs.folder
        system = runs.folder.parent
        files |= {root / "systems" / f"{system.name}.json", runs.folder / SCALING_FILE}
        files |= {*system.glob("README*"), *runs.folder.glob("README*")}
        files |= {path for log in runs.logs for path in _run_files(log)}
        verbatim |= set(source_files(source_folder(runs.folder)).values())
        if with_weights:
            verbatim |= {path for log in runs.logs for path in records_of(log).passing_weights.glob("[!.]*")}
    shipped = {path for path in files | verbatim if path.is_file()}
    folders = {folder for path in shipped for folder in path.parents}
    return Contents(_top_folder(sets), sorted(shipped), verbatim, list(_left_out(root, shipped, folders)))


def _run_files(log: Log) -> Iterator[Path]:
    """Yield the places of one run's files. Records count only for the steps that its logs hold."""
    run = records_of(log)
    yield from (log.path, run.log, run.config, run.versions, run.metrics, run.memory, run.energy, *run.earlier_logs())
    yield from (run.data.folder / name for name in prepared.FILES)
    for pattern in ("node_*.txt", "sw_*.txt"):
        yield from power_folder(log).glob(pattern)
    yield from (path for path in run.path.glob("power/*") if re.fullmatch(r"node_\d+\.(txt|jsonl)", path.name))
    for attempt in interrupted_attempts(run):
        yield from (attempt.log, attempt.config)
    for event in (event for attempt, _ in logged_attempts(log) for event in attempt.events):
        if type(step := event.metadata.get("step")) is int and abs(step) < 2**63:
            if event.key == "tracked_stats":
                yield from (run.rollouts(step), run.rollout_tokens(step))
            elif event.key in ("eval_accuracy", "initial_accuracy"):
                yield from (run.evaluation(step), run.evaluation_tokens(step))


def _left_out(folder: Path, shipped: set[Path], folders: set[Path]) -> Iterator[Path]:
    for entry in sorted(folder.iterdir()):
        if entry in folders:
            yield from _left_out(entry, shipped, folders)
        elif entry not in shipped:
            yield entry


def _top_folder(sets: Sequence[RunSet]) -> str:
    names = sorted({str(runs.logs[0].value("submission_org")) for runs in sets})
    if len({name.strip().casefold() for name in names}) > 1:
        cause = f"A package is one organisation's, and these results are from {', '.join(map(repr, names))}."
        raise BadInput(cause, "Give each organisation its own output_dir.")
    return re.sub(r"[^\w.+-]+", "_", names[0])[:MAX_NAME_LENGTH].strip("._-") or "unnamed"


def files_to_package(root: Path, with_weights: bool = False, no_secrets: Sequence[str] = ()) -> Contents:
    """Sort the submission's files, and refuse it if the archive would hold anything private.

    `no_secrets` names lines that only look like a secret, each as FILE:LINE.
    """
    contents, allowed = package_contents(root, with_weights), _allowed_lines(no_secrets)
    ours = {*own_source().values(), *checkout_files().values()}
    for path in with_progress(contents.files, "Searching for secrets", "file"):
        if not path.resolve().is_relative_to(root.resolve()):
            raise BadInput(f"{path} is a link to a file outside the submission.", "Put a copy in its place.")
        is_record = path.is_relative_to(root / "results") and not path.name.startswith("README")
        if is_record:
            _require_shareable_record(path, allowed[path.resolve()])
            continue
        content = path.read_bytes()
        if content not in ours:  # which may well have a word that is some variable's value
            require_no_variable(str(path), content)
            if path in contents.verbatim or path.suffix not in DESCRIPTIVE or b"\0" in content:
                require_no_home(str(path), content)
        require_no_secret(str(path), content, allowed[path.resolve()])
    return contents


def _allowed_lines(places: Sequence[str]) -> dict[Path, set[int]]:
    allowed = defaultdict(set)
    for place in places:
        name, _, line = place.rpartition(":")
        if not (line.isdecimal() and Path(name).is_file()):
            raise BadInput(f"--no-secret: {place} is no line of a file.", "Give FILE:LINE, as the refusal does.")
        allowed[Path(name).resolve()].add(int(line))
    return allowed


def _require_shareable_record(path: Path, allowed: set[int]) -> None:
    run = RunFolder(path.parents[1])
    is_weights = path.parent == run.passing_weights
    if is_weights and path.suffix == ".safetensors":
        return
    content = path.read_bytes()
    holds_completions = path.parent in (run.rollouts(1).parent, run.evaluation(1).parent)
    if path.suffix in (".txt", ".yaml") and not is_weights:
        require_no_recorded_secret(path, allowed)
    elif not (holds_completions or path.suffix == ".safetensors"):
        # Like a completion, a problem or a tokenizer may well say "password: ...".
        only_known_forms = path.parent in (run.passing_weights, run.data.folder)
        require_no_secret(str(path), content, allowed, only_known_forms)
    if not is_weights:
        require_no_variable(str(path), content, REPEAT_THE_RUNS)


def write_package(root: Path, contents: Contents, output: Path) -> None:
    unfinished = output.with_name(f".{uuid.uuid4().hex}.unfinished")  # another command may have the same output
    try:
        with unfinished.open("xb") as file:
            _write_archive(root, contents, file)
        try:
            output.hardlink_to(unfinished)  # unlike a rename, it replaces nothing
        except OSError as error:
            if output.exists():
                raise BadInput(f"--output: {output} was written meanwhile.", "Choose a new file.") from error
            unfinished.rename(output)  # this file system has no links
    finally:
        unfinished.unlink(missing_ok=True)


def _write_archive(root: Path, contents: Contents, destination: IO[bytes]) -> None:
    def archived(name: str) -> io.BufferedReader | io.BytesIO:
        return (root / name).open("rb") if root / name in contents.verbatim else _rewritten(root, name)

    def sha256(name: str) -> str:
        with archived(name) as content:
            return hashlib.file_digest(content, "sha256").hexdigest()

    names = [path.relative_to(root).as_posix() for path in contents.files]
    with ThreadPoolExecutor() as threads:
        hashes = dict(zip(names, threads.map(sha256, names), strict=True))
    listing = manifest.Manifest(format_version=1, files=hashes).model_dump_json(indent=1).encode() + b"\n"
    with (
        igzip_threaded.open(destination, "wb", threads=os.cpu_count() or 1) as compressed,
        tarfile.open(fileobj=compressed, mode="w|", format=tarfile.PAX_FORMAT, bufsize=2**20) as archive,
    ):
        _add(archive, f"{contents.top}/{manifest.NAME}", io.BytesIO(listing))
        for name in with_progress(names, "Compressing", "file"):
            with archived(name) as content:
                _add(archive, f"{contents.top}/{name}", content)


def _add(archive: tarfile.TarFile, name: str, content: IO[bytes]) -> None:
    """Add a file without this host's time, owner or mode."""
    entry = tarfile.TarInfo(name)
    entry.mode = 0o755 if name.endswith(".sh") else 0o644
    entry.size = content.seek(0, os.SEEK_END)
    content.seek(0)
    archive.addfile(entry, content)


def _rewritten(root: Path, name: str) -> io.BufferedReader | io.BytesIO:
    """Open a file as it is archived: with ~ for home folders, and with each system description marked."""
    path = root / name
    if path.suffix not in DESCRIPTIVE:
        return path.open("rb")
    content = path.read_bytes()
    text = content.decode(errors="surrogateescape")
    if name.startswith("systems/"):
        fields = values_without_home(json.loads(content)) | {manifest.PACKAGED_FIELD: manifest.NAME}
        text = json.dumps(fields, indent=2) + "\n"
    elif path.suffix == ".txt":
        text = "\n".join(map(_log_line_without_home, text.split("\n")))
    elif not name.startswith("results/") or path.name.startswith("README"):
        text = without_home(text)
    elif path.suffix == ".yaml":
        text = _config_without_home(text)
    else:
        text = _json_without_home(text)
    return io.BytesIO(text.encode(errors="surrogateescape"))


def _log_line_without_home(line: str) -> str:
    before, mark, event = line.partition(MARK)
    is_prompt = any(f'"key": "{key}"' in event for key in PROMPT_EVENTS)
    return without_home(before) + mark + (event if is_prompt else _json_without_home(event))


def _json_without_home(text: str) -> str:
    """Rewrite the decoded strings, since an escape such as \\n would hide where a path starts."""
    try:
        values = json.loads(text)
        rewritten = values_without_home(values)
    except (ValueError, RecursionError):  # such as the last line of an interrupted attempt's log
        return without_home(text)
    return text if rewritten == values else json.dumps(rewritten)


def _config_without_home(text: str) -> str:
    try:
        sections = yaml.safe_load(text)
        rewritten = {
            name: values if name.partition(".")[0] == "prompt" else values_without_home(values)
            for name, values in sections.items()
        }
    except (yaml.YAMLError, AttributeError, RecursionError):
        return without_home(text)
    if rewritten == sections and without_home(text) == text:
        return text
    return yaml.safe_dump(rewritten, sort_keys=False, allow_unicode=True, width=110)
