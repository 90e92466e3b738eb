#!/usr/bin/env bash
# Usage: images.sh build|bake|push [OPTION...]
#
# Acts on every image in targets.json, or on those of GRAFT_TARGET and GRAFT_VLLM.
set -euo pipefail
source "$(dirname "$0")/common.sh"

listed=$(from_source vllm_graft.stage.targets list \
  --target="${GRAFT_TARGET:-}" --release="${GRAFT_VLLM:-}")
mapfile -t images <<<"$listed" # Each is "TARGET RELEASE".
registry=${GRAFT_REGISTRY:-}
registry=${registry%/}

build_each() {
  local image failed=''
  [[ -z ${GRAFT_IMAGE:-} ]] || die "IMAGE would give every image one name. Use it with make image."
  use_engine
  for image in "${images[@]}"; do
    GRAFT_TARGET=${image% *} GRAFT_VLLM=${image#* } "$repo/scripts/build_image.sh" serve "$@" ||
      failed+=" $(image_name "${image% *}" "${image#* }")"
  done
  [[ -z $failed ]] || die "these did not build:$failed"
}

bake_all() {
  local image name names=() digests='' buildx=(docker buildx)
  [[ -z ${GRAFT_BASE_IMAGE:-}${GRAFT_ABSENT:-}${GRAFT_IMAGE:-}${GRAFT_KIT:-} ]] ||
    die "bake takes no BASE_IMAGE, ABSENT, IMAGE or KIT. Use make image, or edit targets.json."
  ! command -v docker-buildx >/dev/null || buildx=(docker-buildx)
  "${buildx[@]}" version >/dev/null 2>&1 || missing "docker buildx" docker-buildx
  for image in "${images[@]}"; do
    release=${image#* } name=${image/ /-}
    names+=("${name//./_}")
    [[ $digests == *"\"$release\""* ]] ||
      digests+=",\"$release\":\"$(from_source vllm_graft.stage.labels digest "$repo" "$release")\""
  done
  cd "$repo"
  KIT_DIGESTS="{${digests#,}}" REVISION=$(revision) REGISTRY=$registry \
    "${buildx[@]}" bake "$@" "${names[@]}"
}

push_each() {
  local image name names=() absent=''
  [[ -n $registry ]] || die "name the registry: make push REGISTRY=registry.example.com/team"
  # An engine would take any other first part for an account on its default registry.
  [[ $registry =~ ^(localhost|[[:alnum:]-]+([.:][[:alnum:]-]+)+)(/[a-z0-9._-]+)*$ ]] ||
    die "REGISTRY must be HOST[:PORT][/PATH] with a lower-case path, and is $registry"
  use_engine
  for image in "${images[@]}"; do
    name=$(image_name "${image% *}" "${image#* }")
    names+=("$name")
    "$engine" image inspect "$name" >/dev/null 2>&1 || absent+=" $name"
  done
  [[ -z $absent ]] ||
    die "nothing was pushed, because these are not built:$absent. Run make images, or pass TARGET and VLLM."
  for name in "${names[@]}"; do
    "$engine" tag "$name" "$registry/$name"
    "$engine" push "$@" "$registry/$name"
    say "pushed $registry/$name"
  done
}

case ${1:-} in
  build) build_each "${@:2}" ;;
  bake) bake_all "${@:2}" ;;
  push) push_each "${@:2}" ;;
  *) die "usage: images.sh build|bake|push [OPTION...]" ;;
esac
