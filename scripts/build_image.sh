#!/usr/bin/env bash
# Usage: build_image.sh serve|test [BUILD OPTION...]
#
# Builds a stage of the Dockerfile, with its labels filled in. `make image` sets the GRAFT_ variables.
set -euo pipefail
source "$(dirname "$0")/common.sh"
stage=${1:?usage: build_image.sh serve|test [BUILD OPTION...]}
target=${GRAFT_TARGET:?}
use_engine
need python3 python3

from_source() { PYTHONPATH=$repo/src python3 -B "$@"; }

from_source -m vllm_graft.stage.targets "$target" >/dev/null
digest=$(from_source -m vllm_graft.stage.labels digest "$repo" "$release")
version=$(sed -n 's/^version = "\(.*\)"$/\1/p' "$repo/pyproject.toml")
revision=$(git -C "$repo" describe --always --dirty --abbrev=40 --exclude='*' 2>/dev/null || true)

image=vllm-graft:$version-vllm$release-$target
[[ $stage == serve ]] || image=vllm-graft:test
image=${GRAFT_IMAGE:-$image}

"${build[@]}" --target "$stage" --tag "$image" \
  ${GRAFT_BASE_IMAGE:+--build-arg "BASE_IMAGE=$GRAFT_BASE_IMAGE"} \
  --build-arg "VLLM_VERSION=$release" \
  --build-arg "TARGET=$target" \
  --build-arg "ABSENT=${GRAFT_ABSENT:-}" \
  --build-arg "KIT_DIGEST=$digest" \
  --build-arg "KIT_VERSION=$version" \
  --build-arg "REVISION=$revision" \
  "${@:2}" "$repo"
say "built $image"
