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
digest=$(from_source vllm_graft.stage.labels digest "$repo" \
  ${GRAFT_KIT:+"$(realpath -m -- "$GRAFT_KIT")"} "$release")
use_engine

if [[ -n ${GRAFT_KIT:-} ]]; then
  # Only the kit's own parts: its folder may also hold a repository, or an environment.
  context=$(mktemp -d)
  trap 'rm -rf "$context"' EXIT
  mkdir "$context/$(added_kit)"
  for part in vendor_overrides patches graft.lock; do
    [[ ! -e $GRAFT_KIT/$part ]] || cp -RL -- "$GRAFT_KIT/$part" "$context/$(added_kit)"
  done
  chmod -R u+w,a+rX "$context"
  build+=(--build-context "kits=$context" --build-arg "ADDED_KIT=$(added_kit)")
fi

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
