#!/usr/bin/env bash
# Runs `reasoning-grpo` from this checkout's .venv, and sets that up first if it needs to.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
"$root/scripts/install.sh" >&2 || exit 3 # not 1, which means a missed target
exec "$root/.venv/bin/reasoning-grpo" "$@"
