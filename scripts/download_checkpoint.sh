#!/usr/bin/env bash
# Usage: scripts/download_checkpoint.sh [BENCHMARK] [key=value ...]
# Downloads the starting model.
exec "$(dirname "${BASH_SOURCE[0]}")/reasoning-grpo.sh" prepare --model-only "$@"
