#!/usr/bin/env bash
# Usage: with_vllm.sh [--no-stage] COMMAND...
#
# Runs a command in a cached environment that holds real vLLM, staged from this checkout.
#
# Staging changes the environment, so each checkout has its own, and holds it while the command
# runs. They share their files through uv's cache.
set -euo pipefail
source "$(dirname "$0")/common.sh"

pins=("$requirements/vllm-$release.txt" "$requirements/test.txt")
[[ -e ${pins[0]} ]] || die "vLLM $release has no list of pins: ${pins[0]} does not exist"

pythons='>=3.11,<3.15' serves_on_cpu=true
if [[ $release == 0.10.* ]]; then pythons='>=3.11,<3.14' serves_on_cpu=false; fi

install_vllm() {
  say "installing vLLM $release into $1"
  "$bootstrap/uv" venv --quiet --no-project --python "$pythons" "$1"
  "$bootstrap/uv" pip install --quiet --python "$1" "vllm==$release" \
    --constraint "${pins[0]}" --requirement "${pins[1]}"
}

# Deletes the environments of checkouts that are gone, unless a command still holds them.
prune() {
  local home
  for home in "$cache"/checkouts/*/; do
    [[ -L ${home}checkout && ! -e ${home}checkout ]] || continue
    flock --nonblock "${home%/}.lock" rm -rf "$home" || true
  done
}

check_system
device=$(python3 "$repo/scripts/harness/host.py")
[[ $device != cpu ]] || grep -qw avx2 /proc/cpuinfo ||
  die "serving without a GPU needs an x86-64 CPU with AVX2"
use_bootstrap
home=$cache/checkouts/$release-$(tools_fingerprint <(echo "$repo"))
mkdir -p "$cache/checkouts"
exec 9>"$home.lock"
lock "$home" 9
prune

venv=$home/$(tools_fingerprint "${pins[@]}")
[[ -e $venv ]] || rm -rf "$home" # It was made from other pins.
mkdir -p "$home"
ln -sfn "$repo" "$home/checkout"
build_once "$venv" install_vllm
export VIRTUAL_ENV=$venv PATH=$venv/bin:$PATH:$bootstrap
# Without bytecode, each of a server's processes would compile torch and vLLM afresh.
unset PYTHONPATH PYTHONDONTWRITEBYTECODE

if [[ $device == cpu ]]; then
  python3 "$repo/scripts/harness/cpu_platform.py"
  if $serves_on_cpu; then
    site=$(python3 -c 'import sysconfig; print(sysconfig.get_path("platlib"))')
    extension=$("$repo/scripts/cpu/build_extension.sh")
    cp -R --remove-destination "$extension/." "$site"
  fi
fi

if [[ $1 == --no-stage ]]; then
  shift
elif [[ $device == hopper ]]; then
  "$repo/scripts/patch_ops.sh" --target h100 --absent deep_ep
else
  "$repo/scripts/patch_ops.sh" --target cpu
fi
exec "$@"
