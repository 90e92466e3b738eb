"""How each kind of checkpoint stores a matrix, and what its config.json says of that."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from vllm_graft.kernels.matrix import Matrix

_LARGE = ("_proj", "in_proj_qkv", "in_proj_z", "in_proj_qkvz")
_ALL = (*_LARGE, "in_proj_a", "in_proj_b")
_GROUP = 128
_AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


class Format(NamedTuple):
    projections: tuple[str, ...]  # The ends of the names of the modules that it packs.
    pack: Callable  # From a matrix to its tensors, and the values that those hold.
    settings: Callable | None  # From the modules that it leaves in BF16.
    unpack: Callable | None  # From vLLM's loaded layer to its values.

    def describe(self, kept):
        return {"quantization_config": self.settings(kept)} if self.settings else {}


def _fp8(weight):
    stored = Matrix.quantize(weight)
    return {"weight": stored.values, "weight_scale_inv": stored.scales}, stored.dequantize()


def _compressed_fp8(weight):
    stored = Matrix.quantize(weight)
    scales = stored.scales.bfloat16()
    values = Matrix(stored.values, scales.float()).dequantize()
    return {"weight": stored.values, "weight_scale": scales}, values


def _four_bits(weight):
    """Codes of 0 to 15 around 8 as [inputs, outputs], their groups' scales, and their values."""
    groups = weight.T.unflatten(0, (-1, _GROUP))
    scales = (groups.abs().amax(1, keepdim=True) / 7).bfloat16()
    steps = (groups / scales).round()
    return steps.flatten(0, 1).int() + 8, scales.squeeze(1), (steps * scales).flatten(0, 1).T


def _words(codes, order=range(8)):
    """Eight codes of the last dimension to a word, the first of `order` in its lowest bits."""
    nibbles = codes.unflatten(-1, (-1, 8))[..., list(order)].long()
    return (nibbles << 4 * torch.arange(8)).sum(-1).int()


def _gptq(weight):
    codes, scales, values = _four_bits(weight)
    return {
        "qweight": _words(codes.T).T,
        "qzeros": _words(torch.full(scales.shape, 7)),  # The format stores one less.
        "scales": scales,
        "g_idx": torch.arange(len(codes), dtype=torch.int32) // _GROUP,
    }, values


def _awq(weight):
    codes, scales, values = _four_bits(weight)
    packed = _words(codes, _AWQ_ORDER)
    zeros = _words(torch.full(scales.shape, 8))
    return {"qweight": packed, "qzeros": zeros, "scales": scales}, values


def _nvfp4(weight):
    overall, groups = torch.tensor(2.0**-12), weight.unflatten(1, (-1, 16))
    scales = (groups.abs().amax(2, keepdim=True) / 6 / overall).to(torch.float8_e4m3fn)
    steps = scales.float() * overall
    sizes = ((groups / steps).abs()[..., None] - _E2M1).abs().argmin(-1)
    codes = (sizes + 8 * (groups < 0)).flatten(1).byte()
    return {
        "weight": codes[:, ::2] | codes[:, 1::2] << 4,
        "weight_scale": scales.squeeze(2),
        "weight_scale_2": overall,
        "input_scale": torch.tensor(1.0),
    }, (_E2M1[sizes] * groups.sign() * steps).flatten(1)


def _unpack_fp8(layer):
    scales = layer.weight_scale_inv if hasattr(layer, "weight_scale_inv") else layer.weight_scale
    return Matrix(layer.weight, scales).dequantize()


def _steps(words, order=range(8)):
    nibbles = words.data[..., None] >> 4 * torch.arange(8) & 15
    return nibbles[..., torch.tensor(order).argsort()].flatten(-2) - 8


def _unpack_gptq(layer):
    return _steps(layer.qweight.T) * layer.scales.double().repeat_interleave(_GROUP, 0).T


def _unpack_awq(layer):
    return (
        _steps(layer.qweight, _AWQ_ORDER) * layer.scales.double().repeat_interleave(_GROUP, 0)
    ).T


def _unpack_nvfp4(layer):
    codes = torch.stack([layer.weight & 15, layer.weight >> 4], -1).flatten(1).long()
    steps = layer.weight_scale.double().repeat_interleave(16, 1) * layer.weight_scale_2.max()
    return torch.cat([_E2M1, -_E2M1])[codes] * steps


def _compressed_settings(kept):
    fp8 = {"num_bits": 8, "type": "float", "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": fp8 | {"strategy": "block", "block_structure": [128, 128], "dynamic": False},
        "input_activations": fp8 | {"strategy": "group", "group_size": 128, "dynamic": True},
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"group_0": group},
        "ignore": kept,
    }


_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_INT4 = {"bits": 4, "group_size": _GROUP}
_GPTQ = _INT4 | {"quant_method": "gptq", "desc_act": False, "sym": True}
_AWQ = _INT4 | {"quant_method": "awq", "zero_point": True, "version": "gemm"}
_NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}

FORMATS = {
    "bf16": Format((), None, None, None),
    "fp8": Format(_LARGE, _fp8, lambda kept: _FP8 | {"modules_to_not_convert": kept}, _unpack_fp8),
    "compressed-tensors": Format(_LARGE, _compressed_fp8, _compressed_settings, _unpack_fp8),
    "gptq": Format(_LARGE, _gptq, lambda _: _GPTQ, _unpack_gptq),  # vLLM sees what is packed.
    "awq": Format(_LARGE, _awq, lambda kept: _AWQ | {"modules_to_not_convert": kept}, _unpack_awq),
    "nvfp4": Format(_ALL, _nvfp4, lambda kept: _NVFP4 | {"ignore": kept}, _unpack_nvfp4),
}
