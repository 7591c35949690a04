#!/usr/bin/env bash
# Usage, as root: [VENDOR_STACK=FOLDER] scripts/try_docker.sh [key=value ...]
# Builds the Dockerfile without a Docker daemon or a registry, and runs three benchmarks in it with no network.
# Needs Debian's buildah, debootstrap and iproute2, and 40 GB of disk. Not part of .ci/run.
# VENDOR_STACK is a site-packages folder with torch and vLLM for Python 3.11. It is put in the base image, in an
# environment as vendors have, and the build must use it.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

work=$(mktemp -d)
trap 'rm -rf --one-file-system "$work"' EXIT
export STORAGE_DRIVER=${STORAGE_DRIVER:-vfs} BUILDAH_ISOLATION=chroot
buildah=(buildah --root "$work/storage" --runroot "$work/state")

debootstrap --variant=minbase bookworm "$work/base" >"$work/debootstrap.log"
cp /etc/ssl/certs/ca-certificates.crt "$work/base/etc/host-certificates.crt" # for a host behind a proxy
base=$("${buildah[@]}" from scratch)
"${buildah[@]}" add --quiet "$base" "$work/base" /
if [[ -n ${VENDOR_STACK:-} ]]; then
    "${buildah[@]}" run "$base" sh -c \
        'apt-get update -qq && apt-get install -qq libnuma1 python3-venv && python3 -m venv /opt/vendor' >/dev/null
    "${buildah[@]}" add --quiet "$base" "$VENDOR_STACK" /opt/vendor/lib/python3.11/site-packages
fi
"${buildah[@]}" config --env PATH=/opt/vendor/bin:/usr/sbin:/usr/bin:/sbin:/bin --env PIP_CERT=/etc/host-certificates.crt \
    --env SSL_CERT_FILE=/etc/host-certificates.crt "$base"
"${buildah[@]}" commit --quiet --rm "$base" local-base
"${buildah[@]}" build --pull-never --build-arg BASE_IMAGE=local-base --build-arg "USE_INSTALLED=${VENDOR_STACK:+1}" \
    --tag reasoning-grpo .

container=$("${buildah[@]}" from --pull-never reasoning-grpo)
mkdir "$work/data" "$work/results"
inside=("${buildah[@]}" run --volume "$work/data:/data" --volume "$work/results:/results")
for name in $(compgen -e | grep '^HF_HUB_'); do
    inside+=(--env "$name=${!name}")
done
if [[ -n ${VENDOR_STACK:-} ]]; then
    "${inside[@]}" "$container" python -c \
        'import torch, vllm; assert all(one.__file__.startswith("/opt/vendor/") for one in (torch, vllm))'
    set -- system.engine=vllm "$@"
fi
for benchmark in puzzle guess tiny; do
    if [[ $benchmark == tiny ]]; then # the others need no download
        "${inside[@]}" "$container" scripts/download_dataset.sh tiny
    fi
    # shellcheck disable=SC2016 # the inner shell expands it
    unshare --net sh -c 'ip link set lo up && exec "$@"' - "${inside[@]}" "$container" ./run_and_time.sh "$benchmark" "$@"
    grep -q '"status": "success"' "$work/results/$benchmark"-*/result.txt
done
echo "The image built, and each benchmark reached its target in it with no network."
