"""One gated-delta layer's decode step, from its projections to its normed output.

Each launch has requests of its own, whose rings are at every stage between empty and full.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from vllm.forward_context import set_forward_context

from scripts.harness import inputs
from scripts.harness.cases import stock_gated_delta
from scripts.harness.gated_delta_layer import bind_pages, gated_delta_layer
from scripts.harness.standalone import Row, gated_delta_batch
from scripts.harness.timing import graph_microseconds
from vllm_graft.adapters import gated_delta
from vllm_graft.kernels.gated_delta.launcher import Decode
from vllm_graft.kernels.gated_delta.layer import HEAD, Cache, Requests

COLUMNS = {
    "Requests": "{requests}",
    "Ring length": "{length}",
    "Blocks for a head": "{strands}",
    "Stock's ReplaySSM, us": "{stock_us:.1f}",
    "Ours without a ring, us": "{plain_us:.1f}",
    "Ours with it, us": "{ring_us:.1f}",
    "Its states read, TB/s": "{terabytes:.2f}",
    "Its difference from stock": "{difference:.1e}",
}
_REQUESTS_TIMED = 120  # So that L2 does not hold their states.
_ACCEPTED = 3  # Tokens a step, with enough drafts.


@torch.inference_mode()
def measure_ring(
    batches: Sequence[int],
    drafts: int,
    lengths: Sequence[int],
    strands: Sequence[int] = (),
    device: str = "cuda",
    sizes: dict[str, int] | None = None,
) -> list[dict[str, Any]]:
    """Without `strands`, the launcher chooses. Stock's launch that plans a step is not timed."""
    rows: list[dict[str, Any]] = []
    torch.manual_seed(0)
    for length in lengths:
        options = {"use_replayssm": True, "replayssm_buffer_len": length}
        with gated_delta_layer(torch.device(device), sizes or {}, drafts, **options) as layer:
            for requests in batches:
                rows += ({"length": length} | row for row in _measure(layer, requests, strands))
    return rows


def _measure(layer: Any, requests: int, strands: Sequence[int]) -> Iterator[dict[str, Any]]:
    weights, device, tokens = gated_delta.weights_of(layer), layer.A_log.device, 1 + layer.num_spec
    launches, accepted = max(2, -(-_REQUESTS_TIMED // requests)), min(_ACCEPTED, tokens)
    slots = range(1, 1 + launches * requests)
    batches = []
    for launch in range(launches):
        rows = [Row([slot], tokens, 9, accepted) for slot in slots[launch::launches]]
        batches.append(gated_delta_batch(layer.vllm_config, device, rows, drafts=layer.num_spec))
    qkvz, ba = inputs.gated_delta_inputs(weights, requests * tokens)
    out = qkvz.new_empty((len(qkvz), weights.value_heads * HEAD))
    stock_qkvz = qkvz.clone()  # Stock's conv works in place.

    def stock(batch: Any) -> torch.Tensor:
        with set_forward_context({layer.prefix: batch}, layer.vllm_config):
            return stock_gated_delta(layer, stock_qkvz, ba)

    def ours(decode: Decode, tables: Sequence[Requests]) -> float:
        def work() -> None:
            for table in tables:
                decode.launch(table, len(out), read_state_early=True)

        return graph_microseconds(work) / launches

    pages = bind_pages(layer, 1 + len(slots))
    cache = _fill(layer, accepted)
    before, tables = pages.clone(), [gated_delta.decoding_requests(batch) for batch in batches]
    layer._plans_replayssm_decode = True
    expected, *_ = map(stock, batches)
    layer._plans_replayssm_decode = False
    figures = {"stock_us": graph_microseconds(lambda: list(map(stock, batches))) / launches}

    plain = inputs.gated_delta_cache(weights, 1 + len(slots) * tokens, layer.num_spec)
    steps = torch.arange(tokens, dtype=torch.int32, device=device) * len(slots)
    wide = [dataclasses.replace(table, slots=table.slots + steps) for table in tables]
    figures["plain_us"] = ours(Decode(qkvz, ba, weights, plain, out), wide)

    decode = Decode(qkvz, ba, weights, cache, out)
    for count in strands or [decode.strands]:
        decode.strands = count
        pages.copy_(before)
        decode.launch(tables[0], len(out))
        difference = inputs.relative_error(out, expected.double())
        time = ours(decode, tables)
        yield figures | {
            "requests": requests,
            "strands": count,
            "ring_us": time,
            "terabytes": requests * cache.state[0].nbytes / time / 1e6,
            "difference": difference,
        }


def _fill(layer: Any, accepted: int) -> Cache:
    """The rows have no decay, which stock and we write alike. Both get the same count of them."""
    cache, trackers = gated_delta.cache_of(layer), layer.kv_cache[-1]
    assert cache.ring
    cache.conv.normal_()
    for part in (cache.state, cache.ring.updates, cache.ring.keys):
        part.normal_(std=0.1)
    slots = torch.arange(len(trackers), device=trackers.device)
    counts = accepted * (1 + slots % (cache.window // accepted))
    if cache.ring.cursors is None:
        trackers[:, 0], cache.ring.logs[..., -1] = counts, counts[:, None]
    else:
        trackers[:, 1] = counts
    return cache
