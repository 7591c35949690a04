"""The source that a submission's runs executed: where it is kept, and how it differs from this release's."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from reasoning_grpo.config.definitions import CHECKOUT
from reasoning_grpo.output import source as sources
from reasoning_grpo.output.source import Source, own_source, source_sha256
from reasoning_grpo.tools.findings import CheckResult, Finding
from reasoning_grpo.tools.review.run_sets import RunSet

CHECKOUT_FILES = (
    *("configs/**/*.yaml", "configs/**/*.json", "pyproject.toml", "requirements.txt", "requirements/*.txt"),
    *("scripts/install.sh", "scripts/lend_packages.py"),
)


def source_folder(results: Path) -> Path:
    """Return MLPerf's place for the implementation behind ROOT/results/SYSTEM/BENCHMARK."""
    system, benchmark = results.resolve().parts[-2:]
    root = results.parents[2] if results.parts[-3:] == ("results", system, benchmark) else results.resolve().parents[2]
    return root / "benchmarks" / benchmark / "implementations" / system / "src"


def checkout_files(model_name: str = "") -> Source:
    """Read what the source needs to be installed and to run, with this model's weights if the project ships them."""
    paths = [path for pattern in CHECKOUT_FILES for path in CHECKOUT.glob(pattern)]
    models = CHECKOUT / "configs/models"
    paths += [path for path in models.glob("*/*/*") if path.parent == models / model_name]
    return {path.relative_to(CHECKOUT).as_posix(): path.read_bytes() for path in paths if path.is_file()}


def keep_source(source: Source, folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)  # that of an attempt in which no run finished
    for name, content in source.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def source_files(folder: Path) -> dict[str, Path]:
    """List the kept source, without what Python or an editor may leave there."""
    files = {path.relative_to(folder): path for path in sorted(folder.rglob("*")) if path.is_file()}
    return {
        name.as_posix(): path
        for name, path in files.items()
        if not any(part.startswith(".") or part == "__pycache__" for part in name.parts)
    }


def check_source(runs: RunSet) -> CheckResult:
    """Compare the kept source with the logged hash, and with this release. It is only ever read as bytes."""
    assert runs.folder
    folder = source_folder(runs.folder)
    files = source_files(folder)
    if not files or sum(path.stat().st_size for path in files.values()) > 2 * sources.MAX_BYTES:
        problem = "over 512 MiB" if files else "missing"
        return CheckResult(folder, [Finding("source", f"The source that ran is {problem}.")], "source")
    source = {name: path.read_bytes() for name, path in files.items()}
    found, differences = source_sha256(source), list(_differences(source))
    findings = [
        Finding("source", f"This run's source had another hash than the submission's, {found}.", file=log.path)
        for log in runs.logs
        if log.value("source_sha256") != found
    ]
    findings += [Finding("source", difference, status="warning") for difference in differences]
    summary = f"files that differ from this release's: {len(differences)}" if differences else "that of this release"
    return CheckResult(folder, findings, "source", summary, {"differing files": len(differences)})


def _differences(source: Source) -> Iterator[str]:
    ours = own_source()
    for name in sorted(source.keys() | ours.keys()):
        if name not in ours:
            yield f"{name} is the submitter's own."
        elif name not in source:
            yield f"{name} of this release is not among them."
        elif source[name] != ours[name]:
            yield f"{name} differs from this release's."
