#!/usr/bin/env bash
# Usage: scripts/download_dataset.sh [BENCHMARK] [key=value ...]
# Downloads and prepares the problems, and the model whose tokenizer that needs.
exec "$(dirname "${BASH_SOURCE[0]}")/reasoning-grpo.sh" prepare "$@"
