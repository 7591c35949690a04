#!/usr/bin/env bash
# Usage: perf/rehearse_cuda.sh [BENCHMARK ...]
# Takes the CUDA builds of torch and vLLM through every shipped pair of benchmark and GPU system, with no GPU.
# It needs gcc, binutils and about 10 GB for an environment of its own.
# docs/reference/performance.md says what it proves.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

environment=${CUDA_ENVIRONMENT:-$PWD/.venv-cuda}
# === keeps pip from taking a build with a local version, such as +cpu.
wanted=$(sed -E 's/^(torch|torchvision|torchaudio)==/\1===/' requirements.txt)
if [[ $(cat "$environment/installed.txt" 2>/dev/null) != "$wanted" ]]; then
    "${PYTHON:-python3}" -m venv "$environment"
    "$environment/bin/pip" install --quiet --no-deps --requirement <(echo "$wanted")
    echo "$wanted" >"$environment/installed.txt"
fi

# A driver that runs nothing. It has one device, and every other call that vLLM's libraries link to fails.
mkdir -p "$environment/driver"
{
    cat perf/cuda/idle_driver.c
    find "$environment"/lib/*/site-packages/vllm -name '*.so' -exec nm --dynamic --undefined-only {} + |
        grep -oP ' U \Kcu[A-Z]\w+' | sort --unique | grep -vx cuDevicePrimaryCtxGetState |
        sed 's/.*/int &(void) { return 100; }/'
} | gcc -x c -shared -fPIC - -o "$environment/driver/libcuda.so.1" -Wl,-soname,libcuda.so.1

PYTHONPATH=$PWD DRIVER=$environment/driver/libcuda.so.1 exec "$environment/bin/python" perf/cuda/pairs.py "$@"
