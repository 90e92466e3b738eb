#!/usr/bin/env bash
# The official wheel serves on a CPU once it has the extension that this script builds from vLLM's
# source release, against the torch of the python3 on PATH. Prints a cached folder to copy over
# site-packages.
set -euo pipefail
source "$(dirname "$0")/../common.sh"

# vLLM's own list of AVX2 sources, less oneDNN, a large download that F.linear stands in for.
sources() {
  awk '/set\(VLLM_EXT_SRC_AVX2/, /\)/' cmake/cpu_extension.cmake |
    grep -o 'csrc/[^"]*\.cpp' | grep -v dnnl
}

# Turns off the preprocessor block that registers oneDNN's operators.
unregister_onednn() {
  python3 - <<'PYTHON'
from pathlib import Path

bindings = Path("csrc/cpu/torch_bindings.cpp")
text = bindings.read_text()
first_use = text.index('ops.def("release_dnnl_matmul_handler')
end = text.index("#endif", first_use)
bindings.write_text(f"{text[:first_use]}\n#if 0\n{text[first_use:end]}#endif\n{text[end:]}")
PYTHON
}

compile() {
  local jobs flags=(
    -std=gnu++20 -O1 -w -fPIC -fopenmp -mavx2 -mf16c
    -DNDEBUG -DVLLM_CPU_EXTENSION -DVLLM_NUMA_DISABLED -DPy_LIMITED_API=3 -Icsrc -Icsrc/cpu
    -isystem "$headers" -isystem "$torch/include" -isystem "$torch/include/torch/csrc/api/include"
  )
  # Each compiler takes gigabytes, and most of its time goes on torch's headers: parse those once.
  jobs=$(($(env -u OMP_NUM_THREADS nproc) < 4 ? 2 : 4))
  echo '#include <torch/all.h>' >prelude.h
  g++ "${flags[@]}" -x c++-header prelude.h
  sources | xargs -P "$jobs" -I{} g++ "${flags[@]}" -include prelude.h -c {}
  g++ -shared -s -fopenmp ./*.o -L"$torch/lib" -ltorch -ltorch_cpu -lc10 -o "$1"
}

build() {
  say "building vLLM's CPU extension into $1 (once; about 5 minutes on two cores)"
  mkdir -p "$1/source" "$1/site/vllm"
  cd "$1/source"
  unearth --no-binary --download . "vllm==$release" >/dev/null
  tar -xf vllm-*.tar.gz --strip-components=1
  python3 csrc/cpu/generate_cpu_attn_dispatch.py >/dev/null
  unregister_onednn
  compile "$1/site/vllm/_C_AVX2.abi3.so"
  cp "$repo/scripts/cpu/avx2_only.py" "$1/site/vllm_avx2_only.py"
  echo 'import vllm_avx2_only' >"$1/site/vllm_avx2_only.pth"
  rm -rf "$1/source"
}

headers=$(python3 -c 'import sysconfig; print(sysconfig.get_path("include"))')
torch=$(python3 -c 'import sysconfig; print(sysconfig.get_path("platlib"))')/torch
inputs=$(cat "$torch/version.py" "$repo"/scripts/cpu/*.{sh,py} | fingerprint)
build_once "$cache/cpu-extension-$release-$inputs" build
echo "$cache/cpu-extension-$release-$inputs/site"
