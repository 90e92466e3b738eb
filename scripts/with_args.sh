#!/usr/bin/env bash
# Runs a command with the words of make's ARGS added. Quotes group words; nothing is expanded.
set -euo pipefail
source "$(dirname "$0")/common.sh"

lines=$(xargs --no-run-if-empty printf '%s\n' <<<"${GRAFT_ARGS:-}") || die "cannot split ARGS"
words=()
[[ -z $lines ]] || mapfile -t words <<<"$lines"
exec "$@" "${words[@]}"
