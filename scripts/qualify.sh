#!/usr/bin/env bash
# Usage: scripts/qualify.sh [--only STAGE] [--benchmark NAME] [--minutes N] [key=value ...]
# Measures everything that is worth knowing about a new host, into one folder. It needs no network, and installs
# nothing. PYTHON names the interpreter, which is otherwise that of .venv, or else python3.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

if [[ -z ${PYTHON:-} && -x $root/.venv/bin/python ]]; then
    PYTHON=$root/.venv/bin/python
fi
python=${PYTHON:-python3}
export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH} HF_HUB_OFFLINE=1

if ! fault=$("$python" -c 'import reasoning_grpo.cli, torch' 2>&1); then
    echo "error: $python cannot run the benchmark (${fault##*$'\n'})." \
        "Run scripts/install.sh --dev, or name another interpreter with PYTHON=." >&2
    exit 2
fi
exec "$python" "$root/scripts/qualify.py" "$@"
