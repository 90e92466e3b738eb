"""Describes a cache's ring to the kernels, and launches ring_settle.cu."""

import ctypes

from vllm_graft.kernels.gated_delta.layer import Cache, GatedDeltaWeights, Sequences
from vllm_graft.kernels.library import address, fields, launch


class RingFields(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_void_p, "updates keys logs cursors"),
        *fields(ctypes.c_int64, "updates_stride keys_stride logs_stride cursors_stride"),
        *fields(ctypes.c_int, "rows window"),
    )


class _Params(ctypes.Structure):
    _fields_ = (
        ("ring", RingFields),
        *fields(ctypes.c_void_p, "state slots resumes"),
        *fields(ctypes.c_void_p * 2, "checkpoint_offsets checkpoint_slots"),
        *fields(ctypes.c_int64, "state_slot_stride"),
        *fields(ctypes.c_int, "slot_count slots_stride sequences key_heads value_heads"),
    )


def ring_fields(cache: Cache) -> RingFields | None:
    if cache.ring is None:
        return None
    parts = vars(cache.ring).values()
    strides = (0 if part is None else part.stride(0) for part in parts)
    return RingFields(*map(address, parts), *strides, cache.ring.logs.shape[-1], cache.window)


class Settle:
    """Comes before a prefill. With drafts, the caller resets its sequences' cursors after that."""

    def __init__(self, weights: GatedDeltaWeights, cache: Cache) -> None:
        self._device = cache.state.device
        self._params = _Params(
            ring_fields(cache),
            address(cache.state),
            state_slot_stride=cache.state.stride(0),
            slot_count=min(len(cache.conv), len(cache.state)),
            key_heads=weights.key_heads,
            value_heads=weights.value_heads,
        )

    def launch(self, sequences: Sequences) -> None:
        p, slots = self._params, sequences.slots
        p.slots, p.resumes = address(slots), address(sequences.resumes)
        p.slots_stride, p.sequences = slots.stride(0), slots.numel()
        for index, stored in enumerate((sequences.checkpoints, sequences.earlier)):
            p.checkpoint_offsets[index] = stored and address(stored.offsets)
            p.checkpoint_slots[index] = stored and address(stored.slots)
        launch("gated_delta_settle", p, self._device)
