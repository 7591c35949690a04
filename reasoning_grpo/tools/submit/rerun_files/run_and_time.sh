#!/usr/bin/env bash
# Usage: ./run_and_time.sh [key=value ...]
# Makes this submission's runs again, with their config and their seeds.
# shellcheck source-path=SCRIPTDIR
source "$(dirname -- "${BASH_SOURCE[0]}")/setup.sh"
set_up
defaults=(seed=null "output_dir=$work/submission")
for argument in "$@"; do
    [[ $argument != output_dir=* ]] || defaults=(seed=null)
done
launch run "$work/config.yaml" --repeat "$results/result_0.txt" "${defaults[@]}" "$@"
