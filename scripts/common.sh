# shellcheck shell=bash disable=SC2034
# Sourced by the development scripts: the cache, and checks for what the system must provide.

repo=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/vllm-graft
requirements=$repo/scripts/requirements
release=${GRAFT_VLLM:-$(sed -n 's/^ARG VLLM_VERSION=//p' "$repo/Dockerfile")}

say() { printf '==> %s\n' "$*" >&2; }

die() {
  printf 'error: %s\n' "$*" >&2
  exit 1
}

# missing WHAT DEBIAN_PACKAGE
missing() { die "$1 is missing. On Debian or Ubuntu: sudo apt-get install $2"; }

# need PROGRAM DEBIAN_PACKAGE
need() { command -v "$1" >/dev/null || missing "$1" "$2"; }

# Prints Debian's name for each package that `make run` and `make test` need and this machine lacks.
missing_packages() {
  command -v make >/dev/null || echo make
  command -v g++ >/dev/null || echo g++
  command -v flock >/dev/null || echo util-linux
  if ! command -v python3 >/dev/null; then
    printf '%s\n' python3 python3-dev python3-venv
    return
  fi
  # vLLM does not run on 3.10, so there uv fetches a Python, which has its headers.
  python3 -c 'import os, sys, sysconfig
sys.version_info < (3, 11) or os.stat(sysconfig.get_path("include") + "/Python.h")' 2>/dev/null ||
    echo python3-dev
  python3 -c 'import ensurepip' 2>/dev/null || echo python3-venv
}

# Call it before anything is downloaded.
check_system() {
  local packages
  packages=$(missing_packages | paste -sd' ')
  [[ -z $packages ]] || missing "a system package" "$packages"
  python3 -c 'import sys; sys.exit(sys.version_info < (3, 10))' ||
    die "Python 3.10 or later is needed, and python3 is $(python3 --version)"
}

# A short name for whatever arrives on standard input.
fingerprint() { sha256sum | cut -c1-12; }

# lock DIR DESCRIPTOR: waits for DIR's lock, and holds it until the descriptor is closed.
lock() {
  need flock util-linux
  flock --nonblock "$2" && return
  say "waiting for another command that is using $1"
  flock "$2"
}

# build_once DIR FUNCTION: has `FUNCTION DIR` fill DIR, unless an earlier call finished doing so.
# Concurrent callers take turns, and what an interrupted one left is thrown away.
build_once() {
  mkdir -p "$(dirname "$1")"
  (
    lock "$1" 8
    [[ ! -e $1/.complete ]] || exit 0
    rm -rf "$1"
    "$2" "$1" >&2
    touch "$1/.complete"
  ) 8>"$1.lock"
}

# Sets `bootstrap` to a folder of programs that holds the pinned uv and unearth.
use_bootstrap() {
  local home
  need python3 python3
  home=$cache/bootstrap-$(tools_fingerprint "$requirements/bootstrap.txt")
  build_once "$home" install_bootstrap
  bootstrap=$home/bin
}

# Covers the interpreter too: a virtual environment dies with the Python that made it.
tools_fingerprint() {
  python3 -c 'import os, sys; print(os.path.realpath(sys.executable), sys.version)' |
    cat - "$@" | fingerprint
}

install_bootstrap() {
  say "installing uv into $1"
  python3 -c 'import ensurepip' 2>/dev/null || missing "Python's venv module" python3-venv
  python3 -m venv "$1"
  "$1/bin/python" -m pip install --quiet --requirement "$requirements/bootstrap.txt"
}

# from_conda_forge DIR PINS [OPTION...]
from_conda_forge() {
  command -v micromamba >/dev/null ||
    die "micromamba is missing, and it installs $(paste -sd' ' "$2"): https://mamba.readthedocs.io"
  micromamba create --yes --quiet --prefix "$1" --override-channels --channel conda-forge \
    --file "$2" "${@:3}"
}

# Runs a module of the package straight from this checkout.
from_source() {
  need python3 python3
  PYTHONPATH=$repo/src python3 -B -m "$@"
}

kit_version() { sed -n 's/^version = "\(.*\)"$/\1/p' "$repo/pyproject.toml"; }

revision() { git -C "$repo" describe --always --dirty --abbrev=40 --exclude='*' 2>/dev/null || true; }

# The name of the folder in make's KIT, if that is given.
added_kit() { [[ -z ${GRAFT_KIT:-} ]] || basename -- "$(realpath -m -- "$GRAFT_KIT")"; }

# image_name TARGET RELEASE
image_name() {
  local kit
  kit=$(added_kit | LC_ALL=C tr -c 'A-Za-z0-9._\n-' _ | cut -c-64)
  echo "vllm-graft:$(kit_version)-vllm$2-$1${kit:+-$kit}"
}

# Sets `engine` to docker or podman, and the array `build` to its build command.
use_engine() {
  engine=${GRAFT_ENGINE:-}
  if [[ -z $engine ]]; then
    if docker info >/dev/null 2>&1; then
      engine=docker
    elif command -v podman >/dev/null; then
      engine=podman
    else
      missing "a running Docker engine, or podman," podman
    fi
  fi
  command -v "$engine" >/dev/null || die "ENGINE is $engine, which is not a program on PATH"
  build=("$engine" build)
  [[ $engine != *podman ]] || build+=(--format docker)
}
