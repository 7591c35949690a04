"""Find and hash the source that a run executes: this package, and the modules that its config names."""

import ast
import hashlib
import importlib.util
import sys
from collections.abc import Mapping
from functools import lru_cache
from importlib.machinery import PathFinder
from pathlib import Path

import reasoning_grpo
from reasoning_grpo.config import Config
from reasoning_grpo.errors import BadInput

# Each may be module:name.
CODE_KEYS = ("system.engine", "system.trainer", "verifier.reward", "loss.objective", "environment.name")
SUFFIXES = (".py", ".c", ".cc", ".cpp", ".h", ".hpp", ".cu", ".cuh", ".hip")
INSTALLED = ("site-packages", "dist-packages")
MAX_BYTES = 2**28
Source = dict[str, bytes]  # the files, by their path from the folder that they are imported from


def own_source() -> Source:
    """Read this package, with the templates and rule files that belong to its code."""
    package = Path(reasoning_grpo.__file__).parent
    files = _files(package.name, package, (*SUFFIXES, ".html", ".yaml", ".toml", ".sh", ".md"))
    only_in_a_wheel = tuple(f"{package.name}/{name}" for name in ("configs/", "scripts/", "pyproject.toml"))
    return _read({name: path for name, path in files.items() if not name.startswith(only_in_a_wheel)})


def custom_source(config: Config) -> Source:
    """Read the top-level package of each module that the config names, and the uninstalled ones that those import.

    Nothing is imported. A module that cannot be found is left to the ranks, which report it.
    """
    values = config.values()
    named = {str(values[key]).partition(":")[0].partition(".")[0] for key in CODE_KEYS if ":" in str(values.get(key))}
    pending, seen = sorted(named), {reasoning_grpo.__name__, *sys.stdlib_module_names}
    files: dict[str, Path] = {}
    while pending:
        if (name := pending.pop()) in seen:
            continue
        seen.add(name)
        for place in _locations(name):
            if name in named or place.parent.name not in INSTALLED:
                files |= (found := _files(name, place, SUFFIXES))
                sources = (path.read_bytes() for path in found.values() if path.suffix == ".py")
                pending += [module for source in sources for module in _imports(source)]
    return _read(files)


def source_of(config: Config) -> Source:
    return own_source() | custom_source(config)


def source_sha256(source: Mapping[str, bytes]) -> str:
    """Hash the output that `sha256sum` would print for the files, sorted by name."""
    listing = "".join(f"{hashlib.sha256(source[name]).hexdigest()}  {name}\n" for name in sorted(source))
    return hashlib.sha256(listing.encode(errors="surrogateescape")).hexdigest()


def _locations(name: str) -> list[Path]:
    """Return a top-level module's file, or a package's folders. The ranks also import from the working folder."""
    try:
        spec = importlib.util.find_spec(name) or PathFinder.find_spec(name, [str(Path.cwd())])
    except (ImportError, ValueError):
        return []
    if not spec:
        return []
    if spec.submodule_search_locations:
        return list(filter(Path.is_dir, map(Path, spec.submodule_search_locations)))
    return [Path(spec.origin)] if spec.origin and Path(spec.origin).is_file() else []


def _files(name: str, place: Path, suffixes: tuple[str, ...]) -> dict[str, Path]:
    if place.is_file():
        return {place.name: place}
    found = {path.relative_to(place): path for path in place.rglob("*") if path.suffix in suffixes and path.is_file()}
    return {
        f"{name}/{relative.as_posix()}": path
        for relative, path in found.items()
        if not any(part.startswith(".") or part in INSTALLED for part in relative.parts)
    }


@lru_cache(1024)  # a submission reads its source before and after each run
def _imports(source: bytes) -> list[str]:
    """Return the top-level names in a file's absolute import statements."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # importing it gives the better message
        return []
    modules = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            modules.append(node.module)
    return [module.partition(".")[0] for module in modules]


def _read(files: Mapping[str, Path]) -> Source:
    if sum(path.stat().st_size for path in files.values()) > MAX_BYTES:
        raise BadInput(
            "The source of the custom modules is over 256 MiB.",
            "Name a small module that imports the rest from an installed package.",
        )
    return {name: path.read_bytes() for name, path in files.items()}
