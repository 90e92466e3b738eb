"""On a CPU with AVX-512, vLLM must still pick the one extension that we build."""

import sys

import pytest

from tests.stage.checkout import ROOT, run

pytestmark = pytest.mark.vllm(">0.22.1")

ON_A_XEON = """
import avx2_only, torch.cpu as cpu
cpu.get_capabilities = lambda: dict.fromkeys(["avx2", "avx512_f", "avx512_bf16", "amx_tile"], True)
print(cpu._is_avx2_supported(), cpu._is_avx512_supported(), cpu._is_avx512_bf16_supported(),
      cpu._is_amx_tile_supported())
"""


def test_torch_reports_avx2_alone():
    folder = ROOT / "scripts/cpu"
    result = run(sys.executable, "-c", ON_A_XEON, cwd=folder, VLLM_TARGET_DEVICE="cpu")
    assert result.stdout.splitlines()[-1] == "True False False False"
