#!/usr/bin/env bash
# Usage, as root: scripts/try_docker.sh [key=value ...]
# Builds the Dockerfile without a Docker daemon or a registry, and runs `tiny` in it with no network.
# Needs Debian's buildah, debootstrap and iproute2, and 40 GB of disk. Not part of .ci/run.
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
"${buildah[@]}" config --env PATH=/usr/sbin:/usr/bin:/sbin:/bin --env PIP_CERT=/etc/host-certificates.crt \
    --env SSL_CERT_FILE=/etc/host-certificates.crt "$base"
"${buildah[@]}" commit --quiet --rm "$base" local-base
"${buildah[@]}" build --pull-never --build-arg BASE_IMAGE=local-base --tag reasoning-grpo .

container=$("${buildah[@]}" from --pull-never reasoning-grpo)
mkdir "$work/data" "$work/results"
inside=("${buildah[@]}" run --volume "$work/data:/data" --volume "$work/results:/results")
for name in $(compgen -e | grep '^HF_HUB_'); do
    inside+=(--env "$name=${!name}")
done
"${inside[@]}" "$container" scripts/download_dataset.sh tiny
# shellcheck disable=SC2016 # the inner shell expands it
unshare --net sh -c 'ip link set lo up && exec "$@"' - "${inside[@]}" "$container" ./run_and_time.sh tiny "$@"
grep -q '"status": "success"' "$work"/results/*/result.txt
echo "The image built, and tiny reached its target in it with no network."
