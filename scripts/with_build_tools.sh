#!/usr/bin/env bash
# Runs a command with the pinned actionlint, docker-buildx and hadolint on PATH.
set -euo pipefail
source "$(dirname "$0")/common.sh"

install_tools() {
  say "installing the build's linters into $1"
  from_conda_forge "$1" "$requirements/build-conda.txt"
  "$bootstrap/uv" pip install --quiet --python "$bootstrap/python" --target "$1/python" \
    --requirement "$requirements/build.txt"
}

use_bootstrap
tools=$cache/build-tools-$(tools_fingerprint "$requirements"/build{,-conda}.txt)
build_once "$tools" install_tools
PATH=$tools/bin:$tools/python/bin:$PATH exec "$@"
