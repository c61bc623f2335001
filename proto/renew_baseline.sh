#!/usr/bin/env bash
# Records the protocol in baseline.binpb, so that what was added can no longer be changed or
# removed. Refuses if the protocol breaks the present baseline. Needs buf.
set -euo pipefail
cd "$(dirname "$0")"

buf lint
if [ -e baseline.binpb ]; then buf breaking --against baseline.binpb; fi
buf build --exclude-source-info --output baseline.binpb
