"""Our MoE path on vLLM's real layer, built and run as each of two ranks. Kernels are emulated."""

import contextlib
from unittest.mock import Mock, patch

import pytest

from tests.proofs.support import cpu_only, torch

pytestmark = [pytest.mark.vllm(">0.22.1"), cpu_only]

RANKS = 2


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    from tests.adapters import layers

    # Wide enough that half the width is one that the kernel takes.
    wide = dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 256)
    with (
        patch.dict(layers._SMALL, wide),
        layers.decoder_layer(tmp_path_factory.mktemp("model"), is_fp8=False) as decoder,
    ):
        yield decoder


@contextlib.contextmanager
def as_rank(config, rank: int, expert_parallel: bool):
    """Yields the all-reduce of the TP group and of the EP group. Each returns its own share."""
    from vllm import distributed

    groups = distributed.get_tp_group(), distributed.get_ep_group()
    layout = {"tensor_parallel_size": RANKS, "enable_expert_parallel": expert_parallel}
    with contextlib.ExitStack() as stack:
        stack.enter_context(patch.multiple(config.parallel_config, **layout))
        for group in groups:
            pose = {"world_size": RANKS, "rank_in_group": rank}
            stack.enter_context(patch.multiple(group, all_reduce=Mock(wraps=torch.clone), **pose))
        yield [group.all_reduce for group in groups]


def shard_of(whole, prefix: str):
    """This rank's block, cut from the whole one by vLLM's own weight loaders."""
    from vllm.utils.torch_utils import set_default_torch_dtype

    from tests.adapters.layers import _hopper_back_ends

    with set_default_torch_dtype(torch.bfloat16), _hopper_back_ends():
        block = type(whole.layer.mlp)(whole.config, prefix=prefix)
    sources = dict(whole.layer.mlp.named_parameters())
    for name, parameter in block.named_parameters():
        source = sources[name].data
        parameter.data.fill_(torch.nan)
        if not name.endswith(("w13_weight", "w2_weight")):
            parameter.weight_loader(parameter, source)
            continue
        parts = ["w1", "w3"] if "w13" in name else ["w2"]
        for expert, matrix in enumerate(source):
            for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                parameter.weight_loader(parameter, rows, name, part, expert)
    return block


@pytest.mark.parametrize(("expert_parallel", "held"), [(False, (8, 128)), (True, (4, 256))])
def test_the_ranks_reduce_once_and_add_up_to_the_whole(whole, expert_parallel, held):
    from vllm.forward_context import set_forward_context

    from scripts.harness.inputs import activations
    from tests.kernels.checks import assert_rows_close
    from vllm_graft.adapters import moe
    from vllm_graft.kernels.moe.reference import moe_reference

    x, shares = activations(torch.device("cpu"), 5, 256), []
    for rank in range(RANKS):
        with as_rank(whole.config, rank, expert_parallel) as (tp_reduce, ep_reduce):
            block = shard_of(whole, f"rank{rank}.ep{expert_parallel}.layers.0.mlp")
            moe.bind(block.experts, whole.config)
            with set_forward_context(None, whole.config):
                shares.append(block(x))
        experts, _, width = block.experts.routed_experts.w2_weight.shape
        assert (experts, width) == held
        assert (tp_reduce.call_count, ep_reduce.call_count) == (1, 0)
        assert tp_reduce.call_args.args[0].equal(shares[-1]), "something was added afterwards"
    expected = moe_reference(x, moe.weights_of(whole.layer.mlp.experts))
    assert_rows_close(sum(share.double() for share in shares), expected, roundings=2)
