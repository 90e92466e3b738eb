"""Launches prepare.cu and scan.cu."""

import ctypes

import torch

from vllm_graft.kernels.gated_delta.layer import (
    HEAD,
    Cache,
    GatedDeltaWeights,
    Sequences,
    output_for,
)
from vllm_graft.kernels.gated_delta.ring import Settle
from vllm_graft.kernels.library import address, fields, launch
from vllm_graft.kernels.settings import multiprocessors

CHUNK = 64
_LEAD = 12  # Chunks by which the preparation may be ahead of the scan.
# For one chunk of one head: the queries, the keys and a flag; two triangles and two rows of decays.
_KEY_BYTES = 2 * CHUNK * HEAD * 2 + 4
_VALUE_BYTES = 2 * CHUNK * CHUNK * 2 + 2 * CHUNK * 4


class _Params(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_void_p, "qkvz ba conv_weight a_log dt_bias norm_weight conv_state state"),
        *fields(ctypes.c_void_p, "starts slots resumes rows checkpoint_offsets checkpoint_slots"),
        *fields(ctypes.c_void_p, "earlier_offsets earlier_slots workspace out"),
        *fields(ctypes.c_int64, "workspace_bytes conv_slot_stride state_slot_stride"),
        *fields(ctypes.c_int, "slot_count slots_stride qkvz_stride sequences chunks"),
        *fields(ctypes.c_int, "key_heads value_heads prepare_blocks lead"),
        *fields(ctypes.c_float, "epsilon"),
    )


def gated_delta_prefill(
    qkvz: torch.Tensor,
    ba: torch.Tensor,
    weights: GatedDeltaWeights,
    cache: Cache,
    sequences: Sequences,
    *,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Updates the cache and returns [tokens, value heads * 128]. It writes only sequences' rows."""
    out = output_for(qkvz, ba, weights, out)
    sequences.check()
    Prefill(qkvz, ba, weights, cache, out).launch(sequences, 0, qkvz.shape[0])
    return out


class Prefill:
    """A launch with all that does not depend on the batch checked and filled in."""

    def __init__(
        self,
        qkvz: torch.Tensor,
        ba: torch.Tensor,
        weights: GatedDeltaWeights,
        cache: Cache,
        out: torch.Tensor,
    ) -> None:
        output_for(qkvz, ba, weights, out)
        cache.check(weights, 1)
        self._settle = cache.ring and Settle(weights, cache)
        self._like_rows = qkvz.new_empty(0)
        self._rows = [(x.data_ptr(), x.stride(0) * x.element_size()) for x in (qkvz, ba, out)]
        self._params = _Params(
            None,
            None,
            *map(address, (weights.conv, weights.a_log, weights.dt_bias, weights.norm)),
            *map(address, (cache.conv, cache.state)),
            conv_slot_stride=cache.conv.stride(0),
            state_slot_stride=cache.state.stride(0),
            slot_count=min(cache.conv.shape[0], cache.state.shape[0]),
            qkvz_stride=qkvz.stride(0),
            key_heads=weights.key_heads,
            value_heads=weights.value_heads,
            prepare_blocks=_prepare_blocks(qkvz.device, weights.value_heads),
            lead=_LEAD,
            epsilon=weights.epsilon,
        )

    def launch(self, sequences: Sequences, first: int, end: int) -> None:
        """On the rows from `first` up to `end`. The caller has checked the sequences."""
        if self._settle:
            self._settle.launch(sequences)
        p, checkpoints, earlier = self._params, sequences.checkpoints, sequences.earlier
        p.qkvz, p.ba, p.out = (start + first * step for start, step in self._rows)
        p.starts, p.slots = address(sequences.starts), address(sequences.slots)
        p.resumes, p.rows = address(sequences.resumes), address(sequences.rows)
        p.checkpoint_offsets = checkpoints and address(checkpoints.offsets)
        p.checkpoint_slots = checkpoints and address(checkpoints.slots)
        p.earlier_offsets = earlier and address(earlier.offsets)
        p.earlier_slots = earlier and address(earlier.slots)
        p.slots_stride, p.sequences = sequences.slots.stride(0), sequences.slots.numel()
        p.chunks = (end - first) // CHUNK + p.sequences
        p.workspace_bytes = p.chunks * (p.key_heads * _KEY_BYTES + p.value_heads * _VALUE_BYTES)
        workspace = self._like_rows.new_empty(p.workspace_bytes // self._like_rows.element_size())
        p.workspace = address(workspace)
        launch("gated_delta_prefill", p, workspace.device)


def _prepare_blocks(device: torch.device, value_heads: int) -> int:
    """Leaves the scan a pair of multiprocessors for each head, if that is at most half of them."""
    pairs = multiprocessors(device) // 2
    return 2 * (pairs - value_heads if 2 * value_heads <= pairs else pairs)
