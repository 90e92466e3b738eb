#!/usr/bin/env bash
# Runs a command with the pinned ruff, mypy and shellcheck on PATH.
set -euo pipefail
source "$(dirname "$0")/common.sh"

install_linters() {
  say "installing the linters into $1"
  "$bootstrap/uv" venv --quiet --no-project --python "$bootstrap/python" "$1"
  "$bootstrap/uv" pip install --quiet --python "$1" --requirement "$requirements/lint.txt"
}

use_bootstrap
linters=$cache/linters-$(tools_fingerprint "$requirements/lint.txt")
build_once "$linters" install_linters
PATH=$linters/bin:$PATH exec "$@"
