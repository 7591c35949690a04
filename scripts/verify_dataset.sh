#!/usr/bin/env bash
# Usage: scripts/verify_dataset.sh [BENCHMARK] [key=value ...]
# Checks the prepared problems against their hashes.
exec "$(dirname "${BASH_SOURCE[0]}")/reasoning-grpo.sh" verify-data "$@"
