"""Put beside a submission's source what a reviewer needs to make its runs again.

The scripts are the same for every submission. They read its settings from its first run, so no text of the
submitter's ever becomes shell code.
"""

from pathlib import Path

from reasoning_grpo.config import Config
from reasoning_grpo.tools.review.packages.implementation import checkout_files, keep_source

SCRIPTS = Path(__file__).with_name("rerun_files")


def keep_rerun_files(config: Config, implementation: Path) -> None:
    keep_source(checkout_files(config.model.name), implementation / "checkout")
    for path in SCRIPTS.iterdir():
        if not (copy := implementation / path.name).exists():  # the submitter may have added to it
            copy.write_bytes(path.read_bytes())
            if path.suffix == ".sh":
                copy.chmod(0o755)
