#!/usr/bin/env bash
# Runs inside the stand-in's build: installs packages into the system Python, at vLLM's pins.
set -euo pipefail

# The secret is for an index behind a private certificate authority.
if [[ -s /run/secrets/ca ]]; then
  export PIP_CERT=/run/secrets/ca SSL_CERT_FILE=/run/secrets/ca
fi
python3 -m pip install --quiet --no-cache-dir --constraint /tmp/requirements/bootstrap.txt uv
uv pip install --system --no-cache --constraint "/tmp/requirements/vllm-$VLLM_VERSION.txt" "$@"
