#!/usr/bin/env bash
# Runs a command with the pinned pytest and this checkout's package, and without vLLM.
set -euo pipefail
source "$(dirname "$0")/common.sh"

install_pytest() {
  say "installing pytest into $1"
  "$bootstrap/uv" venv --quiet --no-project --python "$bootstrap/python" "$1"
  "$bootstrap/uv" pip install --quiet --python "$1" --requirement "$requirements/test.txt"
}

use_bootstrap
tools=$cache/pytest-$(tools_fingerprint "$requirements/test.txt")
build_once "$tools" install_pytest
# Without bytecode, each process that a test starts would compile the package afresh.
unset PYTHONDONTWRITEBYTECODE
PATH=$tools/bin:$PATH PYTHONPATH=$repo/src exec "$@"
