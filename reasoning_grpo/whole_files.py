"""Writing a file so that a crash leaves the old text or the new, never a part."""

from pathlib import Path


def write_whole(path: Path, text: str) -> None:
    unfinished = path.with_name(f".{path.name}.unfinished")
    unfinished.write_text(text, encoding="utf-8")
    unfinished.replace(path)
