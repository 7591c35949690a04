#!/usr/bin/env bash
# Usage: ./init_datasets.sh [key=value ...]
# Downloads the model and prepares the problems.
# shellcheck source-path=SCRIPTDIR
source "$(dirname -- "${BASH_SOURCE[0]}")/setup.sh"
set_up
launch prepare "$work/config.yaml" "$@"
