#!/usr/bin/env bash
# Runs a command with the words of make's ARGS added. Quotes group words; nothing is expanded.
set -euo pipefail
source "$(dirname "$0")/common.sh"

# Without a line after them, $(...) would drop empty words at the end, as in `-m ''`.
lines=$(xargs --no-run-if-empty printf '%s\n' <<<"${GRAFT_ARGS:-}" && echo end) || die "cannot split ARGS"
mapfile -t words <<<"$lines"
exec "$@" "${words[@]:0:${#words[@]}-1}"
