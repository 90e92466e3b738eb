"""Block-scaled Triton GEMMs under tuned configs whose K tile is not the scale block."""

import pytest

from tests.proofs.support import ints, kernel_proof, torch

pytestmark = kernel_proof()

M, N, K, BLOCK = 16, 128, 512, 128


class Product:
    """Small whole numbers and scales that are powers of two: every sum is exact."""

    def __init__(self, dtype):
        a, b = torch.randint(-2, 3, (M, K)), torch.randint(-2, 3, (N, K))
        self.a_scale, self.b_scale = (
            2.0 ** torch.randint(0, 3, (rows, K // BLOCK)) for rows in (M, N // BLOCK)
        )
        self.expected = (a * self.a_scale.repeat_interleave(BLOCK, 1)) @ (
            b * self.b_scale.repeat_interleave(BLOCK, 1)
        ).T
        self.a, self.b = a.float().to(dtype), b.float().to(dtype)

    def by(self, gemm):
        return gemm(self.a, self.b, self.a_scale, self.b_scale, [BLOCK, BLOCK], torch.float32)


def config(k_tile: int) -> dict[str, int]:
    return {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": k_tile, "GROUP_SIZE_M": 1}


def check_fp8(monkeypatch, k_tile):
    from vllm.model_executor.layers.quantization.utils import fp8_utils

    tuned = {M: config(k_tile)}
    monkeypatch.setattr(fp8_utils, "get_w8a8_block_fp8_configs", lambda *_: tuned)
    product = Product(torch.float8_e4m3fn)
    assert product.by(fp8_utils.w8a8_triton_block_scaled_mm).equal(product.expected)
    assert tuned == {M: config(k_tile)}


@pytest.mark.parametrize("k_tile", [256, 512])
def test_a_wide_tile_gives_the_right_product(monkeypatch, k_tile):
    check_fp8(monkeypatch, k_tile)


@pytest.mark.parametrize("k_tile", [64, 128])
def test_other_tiles_still_do(monkeypatch, k_tile):
    check_fp8(monkeypatch, k_tile)


def test_the_int8_gemm(monkeypatch):
    from vllm.model_executor.layers.quantization.utils import int8_utils

    monkeypatch.setattr(int8_utils, "get_w8a8_block_int8_configs", lambda *_: {M: config(256)})
    product = Product(torch.int8)
    assert product.by(int8_utils.w8a8_block_int8_matmul).equal(product.expected)


def test_the_batched_moe_gemm():
    from vllm.model_executor.layers.fused_moe.experts import fused_batched_moe
    from vllm.triton_utils import tl

    product, output = Product(torch.float8_e4m3fn), torch.empty(1, M, N)
    fused_batched_moe.invoke_moe_batched_triton_kernel(
        *(product.a[None], product.b[None], output, ints([M]), tl.float32),
        *(product.a_scale[None], product.b_scale[None], None),
        use_fp8_w8a8=True,
        use_int8_w8a16=False,
        use_int4_w4a16=False,
        config=config(256),
        per_act_token_quant=False,
        block_shape=[BLOCK, BLOCK],
    )
    assert output[0].equal(product.expected)
