#!/usr/bin/env bash
# Usage: build.sh [BUILD OPTION...]
#
# Builds localhost/vllm-stand-in, a base for machines that reach no image registry. Run it as root.
set -euo pipefail
source "$(dirname "$0")/../common.sh"
use_engine
os_image=localhost/vllm-stand-in-os

scratch=$(mktemp -d)
trap 'rm -rf --one-file-system "$scratch"' EXIT

if ! "$engine" image inspect "$os_image" >/dev/null 2>&1; then
  need debootstrap debootstrap
  say "bootstrapping Debian"
  debootstrap --variant=minbase bookworm "$scratch/debian" >&2
  tar -C "$scratch/debian" -c . |
    "$engine" import --change 'ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin' - "$os_image"
fi

official() { "$repo/scripts/with_official_tools.sh" "$@"; }

context=$scratch/context
mkdir -p "$context/requirements"
extension=$(official "$repo/scripts/with_vllm.sh" --no-stage "$repo/scripts/cpu/build_extension.sh")
cp -R "$extension" "$context/extension"
cp -R "$(official printenv CUDA_HOME)/" "$context/cuda"
from_conda_forge "$context/python" "$requirements/official-conda.txt" --relocate-prefix /opt/python pip
python=$(official python3 -c 'import sysconfig; print(sysconfig.get_python_version())')
cp "$requirements"/{bootstrap,"vllm-$release"}.txt "$context/requirements"
cp "$repo"/scripts/stand_in/{Dockerfile,install.sh} "$context"
"${build[@]}" --tag localhost/vllm-stand-in --build-arg "OS_IMAGE=$os_image" \
  --build-arg "VLLM_VERSION=$release" --build-arg "SITE=/opt/python/lib/python$python/site-packages" \
  "$@" "$context"
