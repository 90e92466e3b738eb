"""The model that the GPU's tests serve is built and bound by real tensor-parallel ranks."""

import pytest

pytestmark = [pytest.mark.vllm(">=0.36.0"), pytest.mark.usefixtures("unbound")]


@pytest.mark.parametrize(
    ("data_ranks", "tensor_ranks", "expert_parallel"),
    [
        pytest.param(1, 2, False, id="TP 2"),
        pytest.param(1, 2, True, id="TP 2 with EP"),
        pytest.param(4, 4, True, id="as in deploy/", marks=pytest.mark.slow),
    ],
)
def test_the_model_and_its_drafter_start_under_require(
    tmp_path, monkeypatch, data_ranks, tensor_ranks, expert_parallel
):
    """vLLM builds the vision tower even for text alone, and cannot split so small a one in FP8."""
    import torch
    from vllm._graft.kernels import settled_outcomes
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.models.qwen3_5.nvidia.model import Qwen3_5MoeForConditionalGeneration
    from vllm.models.qwen3_5.nvidia.mtp import Qwen3_5MoeMTP
    from vllm.utils.torch_utils import set_default_torch_dtype

    from scripts.harness.standalone import engine_config
    from tests.adapters import checkpoints, forked_ranks
    from tests.adapters.test_routed_experts import make_kernel
    from tests.serving.test_two_ranks import ENVIRONMENT, KERNELS, VOCABULARY
    from vllm_graft.adapters import binding

    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    layout = {"data_parallel_size": data_ranks, "tensor_parallel_size": tensor_ranks}
    layout |= {"enable_expert_parallel": expert_parallel}
    drafts = {"method": "mtp", "num_speculative_tokens": 3}
    sizes = {"vocab_size": VOCABULARY, "num_experts": 16}
    config = engine_config(tmp_path, True, sizes, speculative_config=drafts, **layout)
    config.model_config.hf_config.vision_config.num_heads = tensor_ranks
    config.cache_config.use_replayssm = True  # vLLM accepts the flag only with a GPU.
    checkpoints.import_back_ends()

    def work():
        models = []  # A claim lasts as long as its layers.
        for kind in (Qwen3_5MoeForConditionalGeneration, Qwen3_5MoeMTP):
            with set_default_torch_dtype(torch.bfloat16), checkpoints.back_ends(None):
                models.append(initialize_model(config, model_class=kind))
            for name, block in models[-1].named_modules():
                if data_ranks > 1 and name.endswith(".mlp") and hasattr(block, "experts"):
                    make_kernel(block)
            binding.bind_model(models[-1], config)
        return sorted({outcome["kernel"] for outcome in settled_outcomes() if outcome["ready"]})

    for ready in forked_ranks.on_each_rank(config, tmp_path, work):
        assert KERNELS - set(ready) == {"the sampling kernel"}  # The runner binds that one.
