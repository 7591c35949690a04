#!/usr/bin/env bash
# Usage: ./setup.sh [options of checkout/scripts/install.sh]
# Makes a checkout of the source that ran, outside the package, and installs its libraries. The other scripts source it.
set -euo pipefail
here=$(CDPATH='' cd -P -- "$(dirname -- "${BASH_SOURCE[0]}")" && pwd)
implementations=${here%/*}
benchmark=${implementations%/*}
package=${benchmark%/*/*}
results=$package/results/${here##*/}/${benchmark##*/}
work=$(realpath -m -- "${RERUN_DIR:-$package.rerun/${here##*/}/${benchmark##*/}}")

set_up() {
    if [[ ! -f $work/config.yaml ]]; then # the last thing to be copied
        mkdir -p "$work/checkout"
        cp -R "$here/src/." "$here/checkout/." "$here/README.md" "$work/checkout"
        cp "$results/run_0/config.yaml" "$work"
    elif ! cmp -s "$results/run_0/config.yaml" "$work/config.yaml"; then
        echo "error: $work was set up for another submission. Remove it, or set RERUN_DIR." >&2
        exit 2
    fi
    [[ -n ${RERUN_PYTHON:-} ]] || bash "$work/checkout/scripts/install.sh" "$@" >&2 || exit 3
}

# Replaces this shell. The package's source comes before any other copy, also one in the current folder.
launch() {
    export PYTHONSAFEPATH=1 PYTHONPATH=$work/checkout${PYTHONPATH:+:$PYTHONPATH}
    exec "${RERUN_PYTHON:-$work/checkout/.venv/bin/python}" -m reasoning_grpo "$@"
}

if [[ ${BASH_SOURCE[0]} == "$0" ]]; then
    set_up "$@"
fi
