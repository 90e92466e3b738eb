"""The defaults that we change: only where our kernels will run, and the user has set nothing."""

import logging
import os

import pytest

pytestmark = pytest.mark.vllm


@pytest.fixture
def configure(tmp_path, monkeypatch):
    """vLLM's own configuration of our model, as on a Hopper with the kernels compiled."""
    from vllm.model_executor.models.config import Qwen3_5ForConditionalGenerationConfig as Qwen

    from scripts.harness.standalone import engine_config

    seen = {}
    update = Qwen.verify_and_update_config

    def note(config):  # A CPU has no CUDA graphs, so vLLM goes on to clear these settings.
        update(config)
        seen.update(vars(config.compilation_config))

    def graph_limits(**options):
        seen.clear()
        engine_config(tmp_path, False, {}, **{"enforce_eager": False} | options)
        return tuple(
            seen.get(f"max_{kind}")
            for kind in ("prefill_cudagraph_capture_tokens", "decode_cudagraph_capture_requests")
        )

    if hasattr(update, "graft_wrappers"):  # A proof also runs on stock vLLM, with no adapter.
        monkeypatch.setattr("vllm_graft.adapters.defaults.check_machine", lambda: None)
    monkeypatch.setattr(Qwen, "verify_and_update_config", staticmethod(note))
    return graph_limits


@pytest.mark.vllm(">=0.36.0")
class TestGraphSizes:
    def test_the_users_own_sizes_win(self, configure):
        sizes = {"max_num_batched_tokens": 16384, "max_num_seqs": 1024}
        assert configure(**sizes) == (8192, 512)
        own = {"max_prefill_cudagraph_capture_tokens": 64}
        assert configure(compilation_config=own, **sizes) == (64, 512)
        assert configure(cudagraph_capture_sizes=[1, 2], **sizes) == (None, None)
        assert configure(enforce_eager=True, **sizes) == (None, None)

    def test_they_are_left_alone_where_our_kernels_will_not_run(self, configure):
        assert configure(dtype="float32") == (None, None)
        assert configure(compilation_config={"mode": 3}) == (None, None)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (64, True)),
        ({"speculative_config": {"method": "mtp", "num_speculative_tokens": 3}}, (64, True)),
        ({"enable_mamba_shared_prefix_checkpoint": False}, (64, False)),
        ({"prefix_match_unit": 1088}, (1088, None)),
        ({"enable_prefix_caching": False}, (None, None)),
        ({"max_num_batched_tokens": 1024}, (None, None)),
        ({"gdn_prefill_backend": "triton"}, (None, None)),
        ({"tensor_parallel_size": 2}, (None, None)),
        ({"kv_offloading_size": 1}, (None, None)),
    ],
)
@pytest.mark.vllm(">=0.36.0")
def test_prefixes_match_inside_a_block_where_that_is_free(configure, tmp_path, options, expected):
    from scripts.harness.standalone import engine_config

    options = {"max_num_batched_tokens": 8192} | options
    cache = engine_config(tmp_path, False, {}, **options).cache_config
    assert (cache.prefix_match_unit, cache.enable_mamba_shared_prefix_checkpoint) == expected


@pytest.mark.vllm(">=0.36.0")
def test_a_command_line_tells_an_unset_flag_from_one_turned_off():
    from vllm.engine.arg_utils import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser, flag = FlexibleArgumentParser(), "enable-mamba-shared-prefix-checkpoint"
    EngineArgs.add_cli_args(parser)
    parsed = [parser.parse_args(words) for words in ([], [f"--no-{flag}"], [f"--{flag}"])]
    assert [each.enable_mamba_shared_prefix_checkpoint for each in parsed] == [None, False, True]


def test_steps_with_prompts_get_graphs(configure, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    with caplog.at_level(logging.INFO, "vllm"):
        for _ in range(2):
            assert configure(max_num_batched_tokens=4000, max_num_seqs=24) == (4000, 24)
    said = "capture_tokens was not set, and is now 4000"
    assert sum(said in record.message for record in set(caplog.records)) == 1


@pytest.mark.parametrize("chosen", [None, "1"])
def test_fp8_weights_are_used_as_stored_unless_the_user_says_otherwise(
    decoder, monkeypatch, chosen
):
    import torch
    from vllm import envs
    from vllm.model_executor.model_loader.utils import initialize_model

    from vllm_graft.adapters import binding, stored_weights

    class Model(torch.nn.Module):
        def __init__(self, vllm_config, prefix):
            super().__init__()
            self.rounds_again = envs.VLLM_USE_DEEP_GEMM_E8M0

    environment = {name: text for name, text in os.environ.items() if "E8M0" not in name}
    monkeypatch.setattr(os, "environ", environment)
    if chosen:
        environment[stored_weights.VARIABLE] = chosen
    assert initialize_model(decoder.config, model_class=Model).rounds_again  # There is no Hopper.
    monkeypatch.setattr(binding, "check_machine", lambda: None)
    is_ours = decoder.config.quant_config is not None and not chosen
    assert initialize_model(decoder.config, model_class=Model).rounds_again != is_ours
