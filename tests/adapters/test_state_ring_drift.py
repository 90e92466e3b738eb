"""After a long answer, the ring's state is no further off than that of stock's default kernel."""

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.vllm(">=0.36.0")]

STEPS = 4096


def test_under_very_weak_and_very_strong_decay():
    import torch
    from vllm.forward_context import set_forward_context

    from scripts.harness import inputs
    from scripts.harness.cases import decode_metadata
    from scripts.harness.gated_delta_layer import gated_delta_layer
    from tests.adapters.test_state_ring import SIZES, stock_kernels
    from tests.kernels.test_gated_delta import exact_copy, requests_on
    from tests.kernels.test_gated_delta_prefill import DECAYS
    from vllm_graft.adapters.gated_delta import weights_of
    from vllm_graft.kernels.gated_delta.launcher import gated_delta_decode
    from vllm_graft.kernels.gated_delta.reference import current_state, gated_delta_reference

    with stock_kernels() as device, gated_delta_layer(device, SIZES) as layer:
        layer.A_log.copy_(torch.tensor(list(DECAYS.values())))  # One for each head.
        weights, one = weights_of(layer), requests_on(device, [[1]])
        cache = inputs.gated_delta_ring_cache(weights, 2)
        exact, layer.kv_cache = exact_copy(cache), (cache.conv.clone(), cache.state.clone())
        unused = cache.conv.new_empty((1, *cache.state.shape[1:3]))
        with set_forward_context({layer.prefix: decode_metadata(one.slots[0])}, layer.vllm_config):
            for _ in range(STEPS):
                qkvz, ba = inputs.gated_delta_inputs(weights, 1)
                gated_delta_reference(qkvz, ba, weights, exact, one)
                gated_delta_decode(qkvz, ba, weights, cache, one)
                layer._forward_core(qkvz[:, : weights.channels], *layer.split_ba(ba), unused)

    states = zip(DECAYS, current_state(cache, 1), layer.kv_cache[1][1], exact.state[1], strict=True)
    for decay, ours, stock, expected in states:
        ours, stock = (inputs.relative_error(state, expected) for state in (ours, stock))
        print(f"Under {decay} decay, our error is {ours:.1e} and stock's is {stock:.1e}")
        assert ours <= stock < 0.1
