"""Batches for the sampling kernel, and its noise worked out apart from it."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from vllm_graft.kernels.sampling.launcher import Settings, Step

QWEN = {"top_k": 20, "top_p": 0.95, "presence": 1.5}


class Request(NamedTuple):
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = -0x123456789ABCDEF
    repetition: float = 1.0
    frequency: float = 0.0
    presence: float = 0.0
    prefill_length: int = 5
    prompt: Sequence[int] = ()
    output: Sequence[int] = ()
    drafts: Sequence[int] = ()


def tables(device, vocabulary, requests, positions=(9,)):
    """A batch that holds each request once at each position. Slots run against the rows."""
    columns = {name: [getattr(each, name) for each in requests[::-1]] for name in Request._fields}
    columns["top_k"] = [k or vocabulary for k in columns["top_k"]]
    types = {"top_k": torch.int32, "seed": torch.int64, "prefill_length": torch.int32}
    numbers = [
        torch.tensor(columns[name], dtype=types.get(name, torch.float32))
        for name in Request._fields[:9]
    ]
    in_prompt = np.zeros((len(requests), -(-vocabulary // 32) * 32), bool)
    counts = np.zeros((len(requests), vocabulary), np.int32)
    for slot, request in enumerate(requests[::-1]):
        in_prompt[slot, list(request.prompt)] = True
        np.add.at(counts[slot], list(request.output), 1)
    bits = np.packbits(in_prompt, axis=1, bitorder="little").view(np.int32)
    settings = (*numbers, torch.from_numpy(bits), torch.from_numpy(counts))

    rows, sizes, lengths = [], [], []
    for (index, request), position in itertools.product(enumerate(requests), positions):
        slot, tokens = len(requests) - 1 - index, (0, *request.drafts)
        rows += [(slot, i, token, position + i) for i, token in enumerate(tokens)]
        sizes.append(len(tokens))
        lengths.append(position + len(tokens))
    slots, ordinals, tokens, places = torch.tensor(rows).T.contiguous()
    step = (
        slots,
        ordinals.int(),
        torch.arange(len(rows)).flip(0),
        tokens.flip(0).int(),
        places.flip(0),
        torch.tensor([0, *itertools.accumulate(sizes)]).int(),
        torch.tensor(lengths).int(),
    )
    return Step(*(x.to(device) for x in step)), Settings(*(x.to(device) for x in settings))


def exponential_noise(seed, positions, tokens):
    """From MurmurHash3 of the seed, a position and a token."""

    def rotate(word, bits):
        return word << bits | word >> (32 - bits)

    state = np.zeros(1, np.uint32)
    for word in (seed & 0xFFFFFFFF, seed >> 32 & 0xFFFFFFFF, positions, tokens):
        word = rotate(np.array(word, np.uint32, ndmin=1) * 0xCC9E2D51, 15) * 0x1B873593
        state = rotate(state ^ word, 13) * 5 + 0xE6546B64
    state ^= 16
    state = (state ^ state >> 16) * 0x85EBCA6B
    state = (state ^ state >> 13) * 0xC2B2AE35
    return torch.from_numpy(-np.log1p(-((state ^ state >> 16) + 0.5) / 2**32))


def assert_drawn_from(tokens, distribution):
    """Pearson's test, with the rare tokens pooled. A right kernel fails one seed in a million."""
    seen = torch.bincount(tokens.cpu(), minlength=len(distribution)).double()
    expected = distribution.cpu() * len(tokens)
    assert not seen[expected == 0].any(), "a token was drawn that the filters drop"
    order = expected.argsort(descending=True, stable=True)
    cells = (expected[order].cumsum(0) / 20).ceil().unique(return_inverse=True)[1]
    seen, expected = (torch.bincount(cells, each[order]) for each in (seen, expected))
    seen, expected = seen[expected > 0], expected[expected > 0]
    if len(seen) > 1:
        statistic = ((seen - expected).square() / expected).sum()
        assert (
            torch.special.gammaincc(statistic.new_tensor(len(seen) - 1) / 2, statistic / 2) > 1e-6
        )
