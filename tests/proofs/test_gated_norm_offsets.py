"""Qwen3.5's gated norm on a gate whose last row lies 2**31 elements in."""

from tests.proofs.support import DEVICE, changed_module, kernel_proof, torch

pytestmark = kernel_proof()

ROWS, SIZE, STRIDE = 3, 128, 2**30


def huge_tensor(size: int, folder):
    """8 GB. On the CPU it is a sparse file, so only the pages in use take memory."""
    if DEVICE != "cpu":
        return torch.zeros(size, dtype=torch.float16)
    tensor = torch.from_file(str(folder / "gate"), shared=True, size=size, dtype=torch.float16)
    (folder / "gate").unlink()
    return tensor


def test_a_row_past_int32_reads_its_own_gate(tmp_path):
    norm = changed_module("fused_gdn_gated_norm").fused_gdn_gated_rms_norm
    # The gate starts half way in, so that an offset which wraps reads zeros and does not crash.
    gate = huge_tensor(2**32 + SIZE, tmp_path).as_strided((ROWS, SIZE), (STRIDE, 1), 2**31)
    gate.copy_(torch.randn(ROWS, SIZE))
    x, weight, output = torch.randn(ROWS, SIZE), torch.randn(SIZE), torch.empty(ROWS, SIZE)
    norm(x, gate, weight, output, 1e-6, 1, SIZE, True, "silu")

    functional = torch.nn.functional
    expected = functional.rms_norm(x, [SIZE], weight, 1e-6) * functional.silu(gate.float())
    assert output.isclose(expected, atol=1e-4).all(1).tolist() == [True] * ROWS
