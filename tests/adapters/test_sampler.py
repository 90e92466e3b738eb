"""vLLM's own Sampler and RejectionSampler, with and without our kernel."""

import pytest
import torch

from tests.kernels.conftest import cuda, device  # noqa: F401
from tests.kernels.sampling_cases import assert_drawn_from

pytestmark = pytest.mark.vllm

QWEN = {"top_k": 20, "top_p": 0.95, "presence_penalty": 1.5}
SETTINGS = [
    QWEN,
    {"temperature": 0.0},
    {"temperature": 0.0, "frequency_penalty": 2.0},
    {"temperature": 0.7},
    {"top_k": 3, "temperature": 2.0, "repetition_penalty": 1.21},
    {"top_k": 300, "top_p": 0.9, "temperature": 1.5},
    {"top_p": 0.7, "presence_penalty": -1.0},
    {"top_k": 40, "top_p": 0.8, "min_p": 0.1, "frequency_penalty": 0.5},
]
SYNTHETIC = {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 2.5}


class Case:
    """Logits with many ties and some -inf, whose best tokens are in the history and the drafts."""

    def __init__(self, on):
        self.device, self.vocabulary = on, 248_320 if on.type == "cuda" else 1024
        logits = (torch.randn(self.vocabulary) * 8).round() / 4
        logits[torch.rand(self.vocabulary) < 0.1] = -torch.inf
        self.best = logits.argsort(descending=True, stable=True)[:40].tolist()
        logits[self.best[:2]] += 2
        self.row = logits.bfloat16().to(on)

    def sampling(self, settings, drafts=0, seeded=True, **options):
        from vllm import SamplingParams

        from scripts.harness.sampler import Request, Sampling

        requests = [
            Request(
                SamplingParams(**each, seed=i - 2**40 if seeded else None),
                self.best[1::3],
                self.best[2::2] + self.best[2::6],
                self.best[: drafts - (i % 5 == 4)] if drafts else (),
            )
            for i, each in enumerate(settings)
        ]
        return Sampling(self.device, self.vocabulary, requests, **options)

    def run(self, sampling):
        return sampling(self.row.repeat(len(sampling.batch.logits_indices), 1))


@pytest.fixture
def case(device, monkeypatch):  # noqa: F811
    from vllm.v1.worker.gpu import buffer_utils

    from vllm_graft.adapters import sampler

    if device.type == "cpu":
        if torch.cuda.is_available():
            pytest.skip("with a GPU, stock's kernels run on it")
        monkeypatch.setattr(buffer_utils, "is_uva_available", lambda: False)
    built = Case(device)
    built.launches = []
    monkeypatch.setattr(sampler, "note_launch", built.launches.append)
    return built


def tokens_of(output):
    rows = zip(output.sampled_token_ids.tolist(), output.num_sampled.tolist(), strict=True)
    return [row[:count] for row, count in rows]


def assert_same(ours, stock):
    assert tokens_of(ours) == tokens_of(stock)
    for name in ("sampled_token_ids", "num_sampled", "num_rejected"):
        mine, theirs = getattr(ours, name), getattr(stock, name)
        assert (mine.shape, mine.dtype) == (theirs.shape, theirs.dtype)
    assert torch.equal(ours.num_rejected, stock.num_rejected)


@pytest.mark.vllm(">=0.36.0")  # Before, stock breaks ties in no stated order.
@pytest.mark.parametrize("drafts", [0, 2])
def test_seeded_requests_get_stocks_tokens(case, drafts):
    steps = 30 if case.device.type == "cuda" else 2
    stock = case.sampling(SETTINGS * 2, drafts)
    ours = case.sampling(SETTINGS * 2, drafts).with_our_kernel()
    counts = set()
    for _ in range(steps):
        assert_same(result := case.run(ours), case.run(stock))
        counts.update(result.num_sampled.tolist())
        ours.batch.positions += 3
        stock.batch.positions += 3
    assert counts == set(range(1, drafts + 2))
    assert len(case.launches) == steps


def test_synthetic_acceptance_takes_the_drafts_that_stock_does(case):
    settings = [{"temperature": 0.0}, {"min_p": 0.01, "presence_penalty": 1.5}] * 5
    stock, ours = (case.sampling(settings, 2, verification=SYNTHETIC) for _ in range(2))
    assert_same(result := case.run(ours.with_our_kernel()), case.run(stock))
    assert case.launches and len(result.num_sampled.unique()) > 1


@pytest.mark.vllm(">=0.36.0")
def test_requests_without_a_seed_are_drawn_from_what_stocks_filters_leave(case):
    import numpy as np

    np.random.seed(0)  # vLLM takes their seeds from here.
    stock = case.sampling([QWEN])
    batch = stock.batch
    filtered = stock.sampler.apply_sampling_params(
        case.row[None],
        batch.expanded_idx_mapping,
        batch.idx_mapping,
        batch.idx_mapping_np,
        batch.positions,
        batch.input_ids,
        batch.expanded_local_pos,
        batch.seq_lens_cpu_upper_bound.numpy(),
    )
    ours = case.sampling([QWEN] * 16, seeded=False).with_our_kernel()
    tokens = []
    for _ in range(1000 if case.device.type == "cuda" else 20):
        tokens.append(case.run(ours).sampled_token_ids)
        ours.batch.positions += 1
    assert len(torch.cat(tokens, 1).unique(dim=0)) == 16
    assert_drawn_from(torch.cat(tokens).flatten(), filtered[0].double().softmax(0))


@pytest.mark.parametrize("drafts", [0, 2])
def test_raw_log_probabilities_are_stocks(case, drafts):
    settings = [{"temperature": 0.7, "logprobs": 3}, {"temperature": 0.0, "presence_penalty": 2.0}]
    stock = case.run(case.sampling(settings, drafts))
    ours = case.run(case.sampling(settings, drafts).with_our_kernel())
    assert_same(ours, stock)
    torch.testing.assert_close(
        ours.logprobs_tensors[:3], stock.logprobs_tensors[:3], rtol=0, atol=0
    )
    assert ours.logprobs_tensors[3:] == stock.logprobs_tensors[3:]
    assert case.launches


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({"logit_bias": {5: 50.0}}, {}),
        ({"allowed_token_ids": [5]}, {}),
        ({"min_tokens": 9, "stop_token_ids": [5]}, {}),
        ({"_bad_words_token_ids": [[5]]}, {}),
        ({"logprobs": 1}, {"logprobs_mode": "processed_logprobs"}),
        ({}, {"use_fp64_gumbel": True}),
        ({}, {"drafts": 2, "verification": {"rejection_sample_method": "block"}}),
    ],
)
def test_what_the_kernel_does_not_do_goes_to_stock(case, settings, options):
    batch = [{"temperature": 0.7}, settings]
    stock, ours = (case.sampling(batch, **options) for _ in range(2))
    assert_same(case.run(ours.with_our_kernel()), case.run(stock))
    assert not case.launches


def test_a_step_that_would_go_to_flashinfer_repeats_only_with_our_kernel(case):
    from vllm_graft.adapters.steady import sampling_repeats

    def repeats(sampling):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sampling.sampler, "use_flashinfer", True)
            return sampling_repeats(sampling.sampler, sampling.batch)

    sampling = case.sampling([QWEN], seeded=False)
    assert not repeats(sampling)
    assert repeats(sampling.with_our_kernel())
    biased = case.sampling([QWEN, {"logit_bias": {5: 1.0}}], seeded=False)
    assert not repeats(biased.with_our_kernel())

    # Logits of another type turn the kernel off.
    sampling = case.sampling([{"min_p": 0.1}], seeded=False).with_our_kernel()
    assert repeats(sampling)
    assert len(tokens_of(sampling(case.row[None].float()))[0]) == 1
    assert not case.launches and not repeats(sampling)


def test_loading_the_model_binds_the_sampler_and_the_verifier(case, monkeypatch):
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    from vllm_graft.adapters import binding, sampling

    built = case.sampling([{"temperature": 0.0}], drafts=1)
    runner = object.__new__(GPUModelRunner)
    runner.sampler, runner.rejection_sampler = built.sampler, built.verifier
    runner.device, runner.vllm_config = case.device, None
    runner.masked_token_ids = [0]  # This leaves out the small head, which needs a model.
    monkeypatch.setattr(binding, "check_machine", lambda: None)
    monkeypatch.setattr(binding, "check_config", lambda config: None)
    assert sampling._load_and_bind in GPUModelRunner.load_model.graft_wrappers
    sampling._load_and_bind(lambda runner: None, runner)
    assert tokens_of(case.run(built)) == [[case.best[0]] * 2]
    assert case.launches
