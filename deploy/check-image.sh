#!/usr/bin/env bash
# Builds the CPU image with buildah, and has it pass the chart's test. It needs neither
# a container engine nor a registry: the base is made of Debian's packages.
#
#     deploy/check-image.sh WORK MODEL [OPTION...]
#
# WORK keeps the base and the layers between runs. MODEL is a model's folder or GGUF file, with
# no links that lead out of it. The options go to `buildah build`, such as
# `--build-arg TORCH_INDEX=URL`. Needs root, buildah, debootstrap and ip.
set -euo pipefail
if [ $# -lt 2 ]; then
    echo "Usage: $0 WORK MODEL [OPTION...]" >&2
    exit 2
fi
mkdir -p "$1"
work=$(realpath "$1")
model=$(realpath -e "$2")
cd "$(dirname "$0")/.."
export BUILDAH_ISOLATION=chroot

buildah() { command buildah --root "$work/storage" --runroot "$work/run" "$@"; }

# Like python:3.11-slim-bookworm: Python's headers but no compiler, and pip in /usr/local.
make_base() {
    local container root
    container=$(buildah from scratch)
    root=$(buildah mount "$container")
    debootstrap --variant=minbase --include=ca-certificates,netbase,python3-venv,libpython3-dev \
        bookworm "$root" > "$work/debootstrap.log"
    rm -rf "$root"/var/cache/apt/archives/*.deb "$root"/var/lib/apt/lists/*
    buildah config --env PATH=/usr/local/bin:/usr/local/sbin:/usr/sbin:/usr/bin:/sbin:/bin \
        --env LANG=C.UTF-8 "$container"
    buildah run "$container" python3 -m venv /usr/local
    buildah commit --quiet --rm "$container" instep-base
}

buildah inspect --type image instep-base &> /dev/null || make_base
# buildah 1.28 skips the stage that only a default of DEVICE names.
buildah build --layers --build-arg DEVICE=cpu --build-arg BASE=localhost/instep-base \
    --tag instep "${@:3}" .

container=$(buildah from instep)
trap 'buildah rm "$container" > /dev/null' EXIT
inside="/models/$(basename "$model")"

# As the image's user and with its settings, so on every address: hence a network of its own.
unshare --net sh -c 'ip link set lo up && exec "$@"' - \
    buildah --root "$work/storage" --runroot "$work/run" run \
    --volume "$model:$inside:ro" --volume "$PWD/helm/smoke_test.py:/smoke_test.py:ro" \
    --env MODEL="$inside" --env URL=http://127.0.0.1:8000 "$container" bash -euc '
        id
        instep serve "$MODEL" --cache-tokens 4096 &
        server=$!
        trap "kill $server 2> /dev/null || true" EXIT
        ready="import sys, urllib.request; urllib.request.urlopen(sys.argv[1])"
        until python -c "$ready" "$URL/health" 2> /dev/null; do
            kill -0 $server
            [ $SECONDS -lt 600 ]
            sleep 3
        done
        python /smoke_test.py
        instep status
        kill $server
        wait $server
    ' < /dev/null
echo "The image answered, and stopped cleanly."
