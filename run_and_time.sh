#!/usr/bin/env bash
# Usage: ./run_and_time.sh [BENCHMARK] [key=value ...]
# Trains to the benchmark's target and checks the log. Sets up .venv first if it needs to.
exec "$(dirname "${BASH_SOURCE[0]}")/scripts/reasoning-grpo.sh" run "$@"
