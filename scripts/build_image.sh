#!/usr/bin/env bash
# Usage: build_image.sh serve|test [BUILD OPTION...]
#
# Builds a stage of the Dockerfile, with its labels filled in. `make image` sets the GRAFT_ variables.
set -euo pipefail
source "$(dirname "$0")/common.sh"
stage=${1:?usage: build_image.sh serve|test [BUILD OPTION...]}
target=${GRAFT_TARGET:-h100}

field() { from_source vllm_graft.stage.targets get "$1" "$target" "$release"; }

python=$(field python)
base=${GRAFT_BASE_IMAGE:-$(field base)}
[[ -n $base ]] || die "targets.json has no base for $target on vLLM $release. Pass BASE_IMAGE."
digest=$(from_source vllm_graft.stage.labels digest "$repo" "$release")
use_engine

image=$(image_name "$target" "$release")
[[ $stage == serve ]] || image=vllm-graft:test
image=${GRAFT_IMAGE:-$image}

"${build[@]}" --target "$stage" --tag "$image" \
  --build-arg "BASE_IMAGE=$base" \
  --build-arg "PYTHON=$python" \
  --build-arg "VLLM_VERSION=$release" \
  --build-arg "TARGET=$target" \
  --build-arg "ABSENT=${GRAFT_ABSENT:-}" \
  --build-arg "KIT_DIGEST=$digest" \
  --build-arg "KIT_VERSION=$(kit_version)" \
  --build-arg "REVISION=$(revision)" \
  "${@:2}" "$repo"
say "built $image"
