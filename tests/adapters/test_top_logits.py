"""vLLM's own runner, model and sampler, with the whole head and with its 8-bit copy."""

import logging

import pytest

pytestmark = pytest.mark.vllm(">=0.36.0")

VOCABULARY, HIDDEN = 4104, 256  # vLLM pads the head to 4,160 rows.
QWEN = {"top_k": 20, "top_p": 0.95, "presence_penalty": 1.5}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Without its layers, which no logit needs."""
    import torch
    from vllm.model_executor.layers.logits_processor import LogitsProcessor
    from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
    from vllm.models.qwen3_5.nvidia.model import Qwen3_5MoeForCausalLM

    from scripts.harness import host
    from scripts.harness.standalone import engine_config, one_rank
    from tests.kernels import emulator
    from vllm_graft.adapters import linear

    if host.device() != "cpu":
        pytest.skip("with a GPU, the engine's test runs the adapter on it")
    emulator.load()
    folder = tmp_path_factory.mktemp("model")
    config = engine_config(folder, False, {"vocabulary": VOCABULARY})
    with one_rank(config, folder):
        built = Qwen3_5MoeForCausalLM.__new__(Qwen3_5MoeForCausalLM)
        torch.nn.Module.__init__(built)
        built.lm_head = ParallelLMHead(VOCABULARY, HIDDEN, params_dtype=torch.bfloat16)
        built.lm_head.cpu_linear = torch.nn.functional.linear
        built.logits_processor, built.vllm_config = LogitsProcessor(VOCABULARY), config
        linear.bind(built.lm_head, config)
        yield built


def fill(head):
    head.weight.data.normal_(std=3 * HIDDEN**-0.5)
    head.weight.data[VOCABULARY:] *= 100


@pytest.fixture
def load(model, monkeypatch, caplog):
    """A runner as loading leaves it, and a batch of requests with these settings."""
    import weakref

    import torch
    from vllm import SamplingParams
    from vllm.v1.worker.gpu import buffer_utils
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner
    from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridModelState
    from vllm.v1.worker.gpu.spec_decode.mtp.speculator import MTPSpeculator

    from scripts.harness.sampler import Request, Sampling
    from vllm_graft.adapters import binding, sampling, top_logits

    monkeypatch.setattr(buffer_utils, "is_uva_available", lambda: False)
    monkeypatch.setattr(binding, "check_machine", lambda: None)
    monkeypatch.setattr(top_logits, "_bound", weakref.WeakSet())
    monkeypatch.setattr("vllm._graft.kernels._outcomes", [])
    monkeypatch.setattr("vllm._graft.kernels._claims", [])
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    monkeypatch.setenv("VLLM_GRAFT_KERNELS", "require")
    caplog.set_level(logging.INFO, "vllm")
    torch.manual_seed(0)
    fill(model.lm_head)

    def load_runner(settings, drafts=(), changes=None, **options):
        output = range(0, VOCABULARY, 9)
        requests = [
            Request(SamplingParams(**each, seed=seed), output=output, drafts=drafts)
            for seed, each in enumerate(settings)
        ]
        built = Sampling(torch.device("cpu"), VOCABULARY, requests, **options)
        runner = GPUModelRunner.__new__(GPUModelRunner)
        runner.model, runner.vllm_config, runner.device = model, model.vllm_config, built.device
        runner.sampler, runner.rejection_sampler = built.sampler, built.verifier
        runner.model_state = MambaHybridModelState.__new__(MambaHybridModelState)
        runner.model_state.model, runner.model_memory_usage = model, 0
        runner.batch_sharder = runner.masked_token_ids = runner.speculator = None
        if drafts:
            runner.speculator = MTPSpeculator.__new__(MTPSpeculator)
            runner.speculator.draft_logits = None
        vars(runner).update(changes or {})
        sampling._load_and_bind(lambda runner: None, runner)
        return runner, built.batch

    return load_runner


def step(runner, batch, grammar=None):
    """The tokens, and how many rows were checked, missed and rescored as `graft verify` counts."""
    import torch

    from vllm_graft.verify import top_logits

    states = torch.randn(len(batch.logits_indices), HIDDEN, generator=torch.manual_seed(1))
    checks = top_logits.start(runner)
    tokens = runner.sample(states.bfloat16(), batch, grammar)[0].sampled_token_ids.tolist()
    return tokens, top_logits.finish(runner) if checks else None


@pytest.mark.parametrize("drafts", [(), (5, 6, 7)])
def test_requests_get_the_tokens_that_they_get_from_the_whole_head(load, caplog, drafts):
    settings = [QWEN, {"temperature": 0.0, "repetition_penalty": 1.3}]
    runner, batch = load(settings, drafts)
    assert runner.model_memory_usage > VOCABULARY * HIDDEN
    assert "top-logits kernel runs" not in caplog.text
    tokens, (checked, _, rescored) = step(runner, batch)
    assert "the top-logits kernel runs for up to 32 tokens" in caplog.text
    assert checked == 2 * (1 + len(drafts)) and rescored / checked < VOCABULARY / 8
    runner, batch = load(settings, drafts)
    runner.model_state.graft_kernel = None
    assert step(runner, batch) == (tokens, None)


@pytest.mark.parametrize(
    ("others", "options"),
    [
        ([QWEN | {"logprobs": 0}], {}),
        ([QWEN | {"logprob_token_ids": [5]}], {}),
        ([{"top_p": 0.9}], {}),
        ([{"top_k": 129}], {}),
        ([QWEN | {"presence_penalty": -0.5}], {}),
        ([QWEN | {"frequency_penalty": -0.5}], {}),
        ([QWEN | {"repetition_penalty": 0.9}], {}),
        ([QWEN | {"logit_bias": {5: 50.0}}], {}),
        ([QWEN] * 32, {}),
        ([], {"drafts": (5,), "verification": {"rejection_sample_method": "block"}}),
    ],
)
def test_a_batch_that_needs_more_gets_the_whole_head(load, others, options):
    assert step(*load([QWEN, *others], **options))[1] == [0, 0, 0]


def test_a_grammar_can_choose_a_token_outside_the_top_k(load):
    import numpy as np
    from vllm.v1.core.sched.output import GrammarOutput

    class OnlyTheWorst:
        """Stock's worker needs a CUDA stream."""

        def apply_grammar_bitmask(self, logits, *_):
            self.token = int(logits[0].argmin())
            logits[logits > logits.min()] = -np.inf

    grammar = OnlyTheWorst()
    runner, batch = load([QWEN], changes={"structured_outputs_worker": grammar})
    result = step(runner, batch, GrammarOutput(["0"], np.zeros((1, 1), np.int32)))
    assert result == ([[grammar.token]], [0, 0, 0])


def test_the_copy_is_made_again_in_place_when_either_model_gets_new_weights(load, model):
    from vllm.model_executor.layers.quantization.online.lm_head import restore_quantized_lm_heads

    runner, batch = load([QWEN])
    address = runner.model_state.graft_kernel.copy.codes.data_ptr()
    for finish in (runner.on_target_weights_replaced, lambda: restore_quantized_lm_heads(model)):
        fill(model.lm_head)
        assert step(runner, batch)[1][:2] == [1, 1]
        finish()
        assert step(runner, batch)[1][:2] == [1, 0]
    assert runner.model_state.graft_kernel.copy.codes.data_ptr() == address


def test_the_copy_follows_a_head_that_a_trainer_loads_by_itself(load, model):
    runner, batch = load([QWEN])
    before = step(runner, batch)[0]
    model.load_weights([("lm_head.weight", model.lm_head.weight[:VOCABULARY].roll(99, 0))])
    tokens, (checked, missed, _) = step(runner, batch)
    assert tokens != before and (checked, missed) == (1, 0)


def test_a_head_can_be_reloaded_layer_by_layer(load, model):
    from vllm.model_executor.model_loader import reload

    reload.record_metadata_for_reloading(model.lm_head)
    runner, batch = load([QWEN])
    before, head = step(runner, batch)[0], model.lm_head.weight[:VOCABULARY].roll(99, 0)
    reload.initialize_layerwise_reload(model.lm_head)
    model.load_weights([("lm_head.weight", head)])
    reload.finalize_layerwise_reload(model.lm_head, model.vllm_config.model_config)
    runner.on_target_weights_replaced()
    tokens, (checked, missed, _) = step(runner, batch)
    assert tokens != before and (checked, missed) == (1, 0)


def test_it_steps_aside_and_says_why(load, model, monkeypatch, caplog):
    def is_off(reason, **options):
        runner, _ = load([QWEN], **options)
        assert f"the top-logits kernel is off: {reason}" in caplog.text
        return not getattr(runner.model_state, "graft_kernel", None)

    assert is_off("the sampling kernel is off", use_fp64_gumbel=True)
    assert is_off("some tokens are masked", changes={"masked_token_ids": [5]})
    for owner, name, value, reason in [
        (model.lm_head, "tp_size", 2, "the head is split"),
        (model.lm_head.quant_method, "graft_kernel", None, "the linear kernel does not take"),
        (model.vllm_config.model_config, "enable_sleep_mode", True, "sleep mode is on"),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, value)
            assert is_off(reason)


@pytest.mark.parametrize("drafts", [0, 3])
@pytest.mark.parametrize(
    "machine",
    [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("hopper", marks=pytest.mark.gpu)],
)
def test_an_engine_gives_the_same_tokens_and_verify_notices_a_stale_copy(machine, drafts):
    """On a Hopper, from CUDA graphs and under step replay."""
    from scripts.harness import engine, host
    from tests.adapters.top_logits_job import with_and_without_the_copy
    from vllm_graft.verify.judge import compare_top_logits

    if host.device() != machine:
        pytest.skip(f"this vLLM serves on {host.device()}")
    options = {"on_gpu": machine == "hopper", "drafts": drafts}
    result = engine.run_job(with_and_without_the_copy, "ours", None, **options)
    print(result)
    (ours, rows), (whole, _) = result["ours"], result["whole"]
    assert ours == whole and rows >= sum(map(len, ours))
    assert result["logprobs"][1] == 0
    verdicts = [compare_top_logits(*result[copy]).verdict for copy in ("fresh", "stale", "renewed")]
    assert verdicts == ["agrees", "differs", "agrees"]
    assert machine == "cpu" or result["steps_played"] > 100
