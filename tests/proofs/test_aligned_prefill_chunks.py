"""Prefix caching of recurrent state: the scheduler's split and its block manager."""

import itertools
from types import SimpleNamespace

import pytest

pytestmark = pytest.mark.vllm

BLOCK, DRAFTS = 16, 2


def prefill(prompt_length: int, budgets: tuple[int, ...], *, mtp: bool) -> dict[int, int]:
    """For each prefix that ends up cached: its length, and how many tokens its state has seen."""
    import torch
    from vllm import SamplingParams
    from vllm.utils.hashing import sha256
    from vllm.v1.core import kv_cache_utils
    from vllm.v1.core.kv_cache_manager import KVCacheManager
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheGroupSpec, MambaSpec
    from vllm.v1.request import Request

    spec = MambaSpec(
        BLOCK,
        ((1,),),
        (torch.float32,),
        mamba_cache_mode="align",
        num_speculative_blocks=DRAFTS * mtp,
    )
    cache_config = KVCacheConfig(32, [], [KVCacheGroupSpec(["layer"], spec)])
    manager = KVCacheManager(cache_config, 256, BLOCK, use_eagle=mtp)
    scheduler = SimpleNamespace(cache_config=SimpleNamespace(block_size=BLOCK), use_eagle=mtp)
    kv_cache_utils.init_none_hash(sha256)
    hasher = kv_cache_utils.get_request_block_hasher(BLOCK, sha256)
    request = Request("a", list(range(prompt_length)), SamplingParams(), None, block_hasher=hasher)

    seen = {}
    for budget in itertools.chain(budgets, [BLOCK] * 8):
        wanted = min(budget, prompt_length - request.num_computed_tokens)
        if chunk := Scheduler._mamba_block_aligned_split(scheduler, request, wanted):
            manager.new_step_starts()
            assert manager.allocate_slots(request, chunk) is not None
            request.num_computed_tokens += chunk
            # The kernels write the state at a chunk's end to the block of its last token.
            (blocks,) = manager.get_block_ids("a")
            seen[blocks[(request.num_computed_tokens - 1) // BLOCK]] = request.num_computed_tokens
    assert request.num_computed_tokens == prompt_length
    return {
        BLOCK * count: seen.get(cached[0].block_id)
        for count, prefix in enumerate(request.block_hashes, 1)
        if (cached := manager.block_pool.get_cached_block(prefix, [0]))
    }


def wrong_states(*, mtp: bool) -> list[str]:
    """Other requests leave this one uneven shares of each step's token budget."""
    return [
        f"prompt {prompt}, budgets {budgets}: the state cached for {length} tokens has seen {seen}"
        for prompt in (7, 16, 20, 32, 37, 55)
        for budgets in itertools.product((5, 16, 21, 64), repeat=3)
        for length, seen in prefill(prompt, budgets, mtp=mtp).items()
        if seen != length
    ]


def test_with_mtp_a_cached_state_has_seen_exactly_its_prefix():
    assert wrong_states(mtp=True) == []


def test_without_mtp_too():
    assert wrong_states(mtp=False) == []


def test_prefixes_are_still_cached():
    assert prefill(55, (64, 64), mtp=True) == {32: 32}
    assert prefill(20, (18,), mtp=True) == {}
    assert prefill(37, (21, 5, 16), mtp=True) == {16: 16, 32: 32}
