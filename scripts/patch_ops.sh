#!/usr/bin/env bash
# The build stage: turns an installed vLLM into vLLM with a kit. It needs no network and no GPU.
set -euo pipefail
umask 022 # The server may run as another user.

usage="usage: patch_ops.sh [OPTION...]
  --target NAME   the accelerator, from src/vllm_graft/stage/targets.json (default: h100)
  --kit DIR       a kit to apply, after those before it; @shipped, the default, is ours
  --python PATH   the interpreter that runs vLLM (default: the vllm command's, else python3)
  --site DIR      the folder that holds vllm/ (default: where that interpreter finds it)
  --absent NAMES  optional packages that this vLLM lacks, separated by commas, such as deep_ep
  --compiled DIR  take the kernel library from here, if it was compiled from the same sources
  --precompile    also compile what vLLM would compile at its first start; takes minutes"

refuse() {
  printf 'error: %s\n%s\n' "$1" "$usage" >&2
  exit 2
}

repo=$(cd "$(dirname "$0")/.." && pwd -P)
target=h100 kits=() python='' site='' absent='' compiled='' precompile=false
while (($#)); do
  case $1 in
    -h | --help) echo "$usage" && exit ;;
    --precompile) precompile=true && shift && continue ;;
    --*=*) set -- "${1%%=*}" "${1#*=}" "${@:2}" && continue ;;
    --target | --kit | --python | --site | --absent | --compiled) (($# > 1)) || refuse "$1 needs a value" ;;
    *) refuse "unknown option: $1" ;;
  esac
  [[ -n $2 || $1 == --absent ]] || refuse "$1 is empty"
  case $1 in
    --target) target=$2 ;;
    --kit) if [[ $2 == @shipped ]]; then kits+=(--kit "$2"); else kits+=(--kit "$(realpath -m -- "$2")"); fi ;;
    --python) python=$2 ;;
    --site) site=$(realpath -m -- "$2") ;;
    --compiled) compiled=$(realpath -m -- "$2") ;;
    --absent) absent+=,$2 ;;
  esac
  shift 2
done
((${#kits[@]})) || kits=(--kit @shipped)

serving_python() {
  local launcher shebang
  if [[ -z $site ]] && launcher=$(command -v vllm); then
    read -r shebang _ <"$launcher"
    if [[ $shebang == '#!'*/python* ]]; then echo "${shebang#??}" && return; fi
    # A launcher that starts with a shell lies beside its virtual environment's interpreter.
    command -v "$(dirname "$(realpath "$launcher")")/python3" && return
  fi
  echo python3
}

python=${python:-$(serving_python)}
found=$(command -v -- "$python") || refuse "cannot run $python"
python=$(realpath --no-symlinks -- "$found")
# Python looks in the current folder first, and that could be a vLLM source tree.
cd "$repo/scripts"

from_checkout() { PYTHONPATH=$repo/src${PYTHONPATH:+:$PYTHONPATH} "$python" -B "$@"; }

find_vllm() {
  from_checkout -m vllm_graft.stage.targets get arch "$target" >/dev/null
  [[ -z $site ]] || export PYTHONPATH=$site${PYTHONPATH:+:$PYTHONPATH}
  site=$(from_checkout -m vllm_graft.stage.install ${site:+--site "$site"})
  exec 7<"$site"
  release=$(from_checkout -m vllm_graft.stage.install --site "$site" --claim 7)
  # A kit that does not fit stops the build here, before anything has changed.
  from_checkout -m vllm_graft apply --dry-run "${kits[@]}" --site "$site" >/dev/null
  from_checkout -m vllm_graft.stage.symbols "${kits[@]}" -- "$site"
  echo "$site/vllm, run by $python"
}

stage() {
  local started=$SECONDS
  current=$1
  echo "==> $current"
  "${@:2}"
  echo "==> $current: done in $((SECONDS - started)) s"
}

trap '(($? == 0)) || echo "==> $current: FAILED" >&2' EXIT
stage "find vLLM" find_vllm
stage "install vllm-graft" from_checkout -m vllm_graft.stage.package "$repo" "$site"
stage "apply the kit" "$python" -m vllm_graft apply "${kits[@]}" --site "$site"
stage "compile kernels" "$python" -m vllm_graft.stage.kernels \
  --target "$target" --release "$release" ${compiled:+--compiled "$compiled"}
stage "check imports" "$python" -m vllm_graft.stage.imports \
  "${kits[@]}" --site "$site" --target "$target" --absent "$absent"
if $precompile; then
  stage "bake caches" "$python" -m vllm_graft.stage.caches --target "$target" --release "$release"
fi
