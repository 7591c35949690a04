#!/usr/bin/env bash
# Rewrites requirements.txt from pyproject.toml, keeping the versions that still fit. Needs uv.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# vLLM asks for these two from Python 3.12 on. With them, one lock serves 3.11 and newer.
printf 'six\nsetuptools<81\n' |
    uv pip compile --quiet pyproject.toml - --extra vllm --no-annotate --output-file requirements.txt \
        --python-version 3.11 --python-platform x86_64-manylinux_2_31 --custom-compile-command scripts/lock.sh
