"""Our kernels on two ranks, with NCCL and CUDA graphs, against the same four layers on one."""

import functools
import importlib.util
import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.proofs.support import cpu_only

pytestmark = pytest.mark.vllm(">=0.36.0")

VOCABULARY, LENGTHS = 1024, (16, 24, 32, 40, 48, 56, 80)
ROUNDS = 4  # The error of a single round varies by a twentieth from run to run.
ENVIRONMENT = {"VLLM_GRAFT_KERNELS": "require"}
ARGUMENTS = [
    "--use-replayssm",
    "--max-model-len=512",
    "--max-num-seqs=8",
    "--max-num-batched-tokens=512",
    f"--max-logprobs={VOCABULARY}",
    f"--kv-cache-memory-bytes={2**30}",
    "--gpu-memory-utilization=0.01",
    '--kernel-config={"enable_jit_warmup": false, "enable_flashinfer_autotune": false}',
]
KERNELS = {
    "the MoE kernel",
    "the gated-delta prefill",
    "the linear kernel",
    "the sampling kernel",
    "the state ring",
}
AT_ONCE = 4  # Servers. Most of their time goes to starting, on the host.
with_and_without_drafts = pytest.mark.parametrize("drafts", [0, 3], ids=["plain", "mtp"])


def graph_arguments(drafts):
    """Random drafts would all be rejected. Accepting half of them on purpose exercises rollback."""
    sizes = {"cudagraph_capture_sizes": [1 + drafts, 8 * (1 + drafts), 64]}
    mtp = {"method": "mtp", "num_speculative_tokens": drafts}
    mtp |= {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 1 + drafts / 2}
    speculative = [f"--speculative-config={json.dumps(mtp)}"] if drafts else []
    return [f"--compilation-config={json.dumps(sizes)}", *speculative]


@pytest.fixture(scope="module")
def served(request, tmp_path_factory):
    """Each server that the selected tests need runs once, side by side with others."""
    from scripts.harness.accuracy import mean_error, write_checkpoint
    from tests.serving import two_ranks

    def run(folder, layout, drafts):
        arguments, engines = ARGUMENTS + graph_arguments(drafts), 2 if layout == "dp2-ep" else 1
        with two_ranks.serve_layout(model, layout, arguments, folder, ENVIRONMENT) as server:
            decoded = two_ranks.decode_together(server, engines, VOCABULARY, LENGTHS, ROUNDS)
            count = 500 if engines == 2 else 10
            traffic = two_ranks.lopsided_traffic(server, engines, VOCABULARY, count, longest=200)
            kernels = two_ranks.kernels_in_use(server)
        return SimpleNamespace(decoded=decoded, traffic=traffic, kernels=kernels)

    @functools.cache
    def result(layout, drafts):
        found = runs[layout, drafts].result()
        return SimpleNamespace(error=mean_error(reference, found.decoded), **vars(found))

    model = tmp_path_factory.mktemp("model")
    reference = write_checkpoint(model, is_fp8=True)
    users = (item for item in request.session.items if item.module is request.module)
    chosen = [item.callspec.params for item in users if item.get_closest_marker("gpu")]
    cases = {(layout, each["drafts"]) for each in chosen for layout in ("one", each["layout"])}
    with ThreadPoolExecutor(AT_ONCE) as pool:
        runs = {
            case: pool.submit(run, tmp_path_factory.mktemp(case[0]), *case)
            for case in sorted(cases, key=lambda case: case[::-1])
        }
        yield result


def assert_whole_and_finite(traffic, requests):
    """vLLM would refuse to encode a NaN, and gives -9999 for minus infinity."""
    assert [tokens for tokens, _ in traffic] == [4] * requests
    logprobs = [value for _, values in traffic for value in values]
    assert len(logprobs) == 2 * requests
    assert all(-100 < value <= 0 for value in logprobs)


@pytest.mark.gpu
@with_and_without_drafts
@pytest.mark.parametrize("layout", ["tp2", "tp2-ep", "dp2-ep"])
def test_two_ranks_run_our_kernels_and_err_within_a_tenth_of_one(served, layout, drafts):
    one, two = served("one", drafts), served(layout, drafts)
    print(f"{layout}, {drafts} drafts: {two.error:.4f}, against {one.error:.4f} on one rank")
    print("in use:", sorted(two.kernels[0]))
    assert [KERNELS - in_use for in_use in two.kernels] == [set(), set()]
    assert two.error <= 1.1 * one.error
    assert all("step replay" in in_use for in_use in two.kernels)


@pytest.mark.gpu
@with_and_without_drafts
@pytest.mark.parametrize("layout", ["dp2-ep"])
def test_a_rank_may_often_be_idle(served, layout, drafts):
    assert_whole_and_finite(served(layout, drafts).traffic, 500)


@cpu_only
@pytest.mark.slow
@pytest.mark.parametrize("layout", ["tp2-ep", "dp2-ep"])
def test_the_same_launch_and_requests_on_stock_kernels(tmp_path, layout):
    import transformers

    from scripts.harness.accuracy import mean_error
    from scripts.harness.server import SMALL_SERVER
    from scripts.harness.tiny_model import build_tiny_model
    from tests.serving import two_ranks
    from tests.serving.test_parallel_layouts import TOLERANCE

    if importlib.util.find_spec("vllm._C_AVX2") is None:
        pytest.skip("needs vLLM's CPU extension")
    kinds = ["linear_attention", "full_attention"]
    model = build_tiny_model(tmp_path / "model", num_hidden_layers=2, layer_types=kinds)
    arguments, engines = [*SMALL_SERVER, "--max-logprobs=512"], 2 if layout == "dp2-ep" else 1
    with two_ranks.serve_layout(model, layout, arguments, tmp_path, {}) as server:
        decoded = two_ranks.decode_together(server, engines, 512, (2, 3), rounds=2)
        assert_whole_and_finite(two_ranks.lopsided_traffic(server, engines, 512, 12, longest=5), 12)
        assert two_ranks.kernels_in_use(server) == [set(), set()]
    reference = transformers.Qwen3_5MoeForConditionalGeneration.from_pretrained(model).float()
    assert mean_error(reference, decoded) < TOLERANCE
