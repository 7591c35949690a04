"""Let a new environment use this interpreter's packages, and hold its torch and vLLM in place. For install.sh."""

import site
import sys
import sysconfig
from importlib.metadata import distributions
from pathlib import Path

HELD = ("torch", "vllm", "triton", "pytorch-triton")


def main(environment: Path) -> None:
    # --system-site-packages would miss them where this interpreter is in an environment itself.
    folders = [*site.getsitepackages(), *([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])]
    own = Path(sysconfig.get_path("purelib", "venv", {"base": str(environment)}))
    (own / "lent.pth").write_text("".join(f"import site; site.addsitedir({folder!r})\n" for folder in folders))
    versions = {one.name: one.version for one in reversed(list(distributions())) if one.name}
    pins = [f"{name}=={version}\n" for name, version in versions.items() if name.lower().startswith(HELD)]
    (environment / "constraints.txt").write_text("".join(pins))
    (environment / "lender").write_text(sys.executable)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
