#!/usr/bin/env bash
# Installs the client libraries in build/clients, apart from .venv, whose pins they would disturb.
# With --update, it first pins their newest versions in requirements.txt.
set -euo pipefail
cd "$(dirname "$0")/../.."

python=.venv/bin/python
# pip would take minutes over these 170 packages.
uv=build/uv/bin/uv
[ -x "$uv" ] || "$python" -m pip install --quiet --target build/uv uv==0.14.0

if [ "${1-}" = --update ]; then
    "$uv" pip compile --quiet --upgrade --python "$python" --no-annotate --no-header \
        --excludes <(echo torch) --output-file tests/clients/requirements.txt \
        tests/clients/requirements.in
fi

"$uv" venv --quiet --clear --python "$python" build/clients
"$uv" pip install --quiet --python build/clients --no-deps -r tests/clients/requirements.txt

# guidellm imports torch for its data loader. It borrows .venv's, in place of gigabytes more.
packages() { "$1" -c 'import sysconfig; print(sysconfig.get_path("platlib"))'; }
ln -s "$(packages "$python")"/{torch,torchgen,torch-*.dist-info} "$(packages build/clients/bin/python)"
