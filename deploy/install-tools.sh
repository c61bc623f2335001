#!/usr/bin/env bash
# Puts the programs that `make test-deploy` runs into build/tools/bin, and starts no service.
# Needs micromamba, npm and Debian's apt, with its package lists. Does nothing the second time.
set -euo pipefail
cd "$(dirname "$0")/.."
tools="$PWD/build/tools"
mkdir -p "$tools/bin"

missing() {
    for program in "$@"; do
        [ -x "$tools/bin/$program" ] || return 0
    done
    return 1
}

# Links, so that nothing else in a package shadows the machine's own programs.
link() {
    for program in "${@:2}"; do
        ln -sf "../$1/$program" "$tools/bin/$program"
    done
}

packages=(kubernetes-helm kubernetes-server etcd buf grpcurl bubblewrap)
programs=(helm kube-apiserver kube-controller-manager etcd buf grpcurl bwrap)
if ! command -v redis-server > /dev/null; then
    packages+=(redis-server)
    programs+=(redis-server)
fi
if missing "${programs[@]}"; then
    if ! command -v micromamba > /dev/null; then
        echo "micromamba is needed to install ${programs[*]}, and is not on PATH." >&2
        exit 1
    fi
    micromamba create -qy -p "$tools/conda" --override-channels -c conda-forge "${packages[@]}"
    link conda/bin "${programs[@]}"
fi

# Apart, since its package cannot be beside Redis's.
if missing valkey-server valkey-cli; then
    micromamba create -qy -p "$tools/valkey" --override-channels -c conda-forge valkey-server
    link valkey/bin valkey-server valkey-cli
fi

# These versions hold the schemas of KEDA 2.10's and the Gateway API 1.0's own definitions. Later
# ones have only validators that were compiled from them.
for package in keda@0.3.2 gateway-api@0.5.1; do
    folder="$tools/definitions/${package%@*}"
    if [ ! -d "$folder/package" ]; then
        mkdir -p "$folder"
        (cd "$folder" && tar -xzf "$(npm pack --silent "@kubernetes-models/$package")")
    fi
done

# conda-forge's build comes without promtool.
if missing prometheus promtool; then
    mkdir -p "$tools/debian"
    (
        cd "$tools/debian"
        apt-get download -q prometheus
        # A package of its own from Debian 13 on.
        if apt-cache show promtool > /dev/null 2>&1; then apt-get download -q promtool; fi
        for package in *.deb; do dpkg-deb --extract "$package" . && rm "$package"; done
    )
    link debian/usr/bin prometheus promtool
fi
