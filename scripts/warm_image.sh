#!/usr/bin/env bash
# Usage: warm_image.sh [VLLM ARGUMENT...]
#
# Runs `graft warm` in an image on this machine's GPUs, and lays its cache on that image.
# `make warm-image` sets the GRAFT_ variables.
set -euo pipefail
source "$(dirname "$0")/common.sh"

model=${GRAFT_MODEL:-}
[[ -n $model ]] || die "name the model to warm the image for: MODEL=..."
use_engine
image=${GRAFT_IMAGE:-$(image_name "${GRAFT_TARGET:-h100}" "$release")}
[[ ${image##*/} == *:* ]] || image+=:latest
[[ -n ${GRAFT_WARMED:-} || $image != *@* ]] || die "IMAGE names a digest, so pass a tag as WARMED"
warmed=${GRAFT_WARMED:-$image-warm}

options=(--ipc host --env HF_TOKEN)
if [[ -d $model ]]; then
  model=$(realpath -- "$model")
  options+=(--volume "$model:$model:ro")
elif [[ -d ${hub:=${HF_HOME:-$HOME/.cache/huggingface}} ]]; then
  options+=(--volume "$hub:/root/.cache/huggingface")
fi
if [[ -n ${GRAFT_RUN_ARGS:-} ]]; then
  lines=$(xargs printf '%s\n' <<<"$GRAFT_RUN_ARGS") || die "cannot split RUN_ARGS"
  mapfile -t -O "${#options[@]}" options <<<"$lines"
fi
if [[ " ${options[*]}" != *" --gpus"* && " ${options[*]}" != *nvidia.com/gpu* ]]; then
  if [[ $engine == *podman ]]; then options+=(--device nvidia.com/gpu=all); else options+=(--gpus all); fi
fi

scratch=$(mktemp -d) container=''
trap 'rm -rf "$scratch"; [[ -z $container ]] || "$engine" rm --force "$container" >/dev/null' EXIT
# Not `commit`: that would keep the container's variables, the token among them.
container=$("$engine" create "${options[@]}" --no-healthcheck --entrypoint graft "$image" \
  warm --json --verbose --output /tmp/warmed "$model" -- "$@")
"$engine" start --attach "$container" >"$scratch/result.json" || {
  cat "$scratch/result.json" >&2
  die "graft warm failed in $image"
}
"$engine" cp "$container:/tmp/warmed" "$scratch/warmed"

python3 - "$image" "$scratch/result.json" >"$scratch/Dockerfile" <<'PYTHON'
import json, sys
with open(sys.argv[2]) as file:
    result = json.load(file)
print("FROM", sys.argv[1])
print("COPY", json.dumps(["warmed", result["caches"]]))
print(f"LABEL vllm-graft.warmed.gpu={json.dumps(result['gpu'])}")
PYTHON
"${build[@]}" --tag "$warmed" "$scratch"
say "built $warmed"
