"""Each model and format of the family in a real engine, stock and ours, against transformers."""

import functools
import importlib.util
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest

from tests.adapters import family_job
from tests.proofs.support import cpu_only

pytestmark = pytest.mark.vllm(">=0.36.0")

MIXERS = {"the gated-delta kernel", "the gated-delta prefill"}
LINEAR, MOE, NORM = "the linear kernel", "the MoE kernel", "the norm kernel"
UNPACKED = MIXERS | {LINEAR, NORM, "the sampling kernel"}  # Beside packed weights: the logits.
LENGTHS = (24, 32, 40, 48, 56, 64, 96)  # Uneven, so that most steps have padded rows.
SIZES = {
    "vocab_size": family_job.VOCABULARY,
    "num_hidden_layers": 4,
    "layer_types": 3 * ["linear_attention"] + ["full_attention"],
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "num_experts": 16,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 256,
    "shared_expert_intermediate_size": 256,
    "intermediate_size": 512,
    "eos_token_id": 0,
}
_ROPE = {"rope_type": "default", "rope_theta": 10_000_000, "partial_rotary_factor": 0.25}
_MROPE = _ROPE | {"mrope_interleaved": True, "mrope_section": [11, 11, 10]}
_INDEXER = {"n_heads": 4, "kv_heads": 1, "head_dim": 128, "budget": 2048, "compress_ratio": 4}
OWN_SIZES = {
    "Qwen3-Next": {"rope_parameters": _ROPE},
    "Qwen4Exp": {f"indexer_{name}": value for name, value in _INDEXER.items()},
}
# Marlin only reorders four-bit codes as it loads them, so words of all ones must come back.
_PROBE = """
import torch
from vllm import _custom_ops
words = torch.full((16, 128), -1, dtype=torch.int32, device="cuda")
try:
    assert _custom_ops.gptq_marlin_repack(words, 128, 128, 4).eq(-1).all(), "it wrote nothing"
except (AssertionError, RuntimeError) as error:
    print("Marlin:", str(error).splitlines()[0])
"""


class Case(NamedTuple):
    model: str
    weights: str
    kernels: set[str]  # Those that must run.
    mode: str = "auto"
    needs_marlin: bool = False
    linear_backend: str = "auto"


CASES = {
    "compressed-tensors": Case("Qwen3.5", "compressed-tensors", UNPACKED | {MOE}, "require"),
    "dense-fp8": Case("dense Qwen3.5", "fp8", UNPACKED | {"the MLP kernel"}, "require"),
    "qwen3-next": Case("Qwen3-Next", "fp8", {LINEAR, MOE, NORM}),
    "qwen4-exp": Case("Qwen4Exp", "fp8", MIXERS | {LINEAR, MOE}, "require"),
    # On Hopper, Machete multiplies these projections. Packed experts and NVFP4 go to Marlin.
    "dense-gptq": Case("dense Qwen3.5", "gptq", UNPACKED),
    "dense-awq": Case("dense Qwen3.5", "awq", UNPACKED),
    "dense-nvfp4-emulated": Case(
        "dense Qwen3.5", "nvfp4", UNPACKED - {LINEAR}, linear_backend="emulation"
    ),
    **{
        f"moe-{weights}": Case("Qwen3.5", weights, UNPACKED, needs_marlin=True)
        for weights in ("gptq", "awq", "nvfp4")
    },
}


@functools.cache
def without_marlin():
    """Why Marlin cannot run, if it cannot. A failed launch would spoil this process's context."""
    output = subprocess.check_output([sys.executable, "-c", _PROBE], text=True)
    return output.partition("Marlin:")[2].strip()


def write(folder, case):
    from tests.adapters import checkpoints

    sizes = SIZES | {"rope_parameters": dict(_MROPE)} | OWN_SIZES.get(case.model, {})
    return checkpoints.write(folder, case.model, case.weights, **sizes)


def run(folder, case, side, lengths=LENGTHS):
    """Stock runs eagerly. Its prefill is Triton's, which compiles sooner than FlashInfer's."""
    from scripts.harness.engine import run_job

    options, environment = {"linear_backend": case.linear_backend}, {}
    if side == "stock" or not case.kernels >= MIXERS:
        options["gdn_prefill_backend"] = "triton"
    if side == "stock":
        options["enforce_eager"] = True
    else:
        environment = {
            "VLLM_GRAFT_KERNELS": case.mode,
            "VLLM_USE_BREAKABLE_CUDAGRAPH": "1",
        }
    arguments = {"model": str(folder), "environment": environment, "options": options}
    return run_job(family_job.decode, side, None, lengths=lengths, **arguments)


def typical_error(reference, requests, shift=0):
    """The median position's, which a near-tie between two experts leaves alone.

    With a shift, each position is compared with another, which shows how far off nonsense is.
    """
    import torch

    errors = []
    for request in requests:
        served = torch.tensor(request["logprobs"]).roll(shift, 0)
        with torch.no_grad():
            logits = reference(torch.tensor([request["tokens"][:-1]]), use_cache=False).logits
        errors.append((logits[0, -len(served) :].log_softmax(-1) - served).abs().mean(-1))
    return float(torch.cat(errors).median())


@pytest.fixture(scope="module")
def started(request, tmp_path_factory):
    """The selected tests' engines run side by side, one to a core."""
    users = (item for item in request.session.items if item.module is request.module)
    names = [item.callspec.params["name"] for item in users if item.get_closest_marker("gpu")]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        runs = {}
        for name in sorted(names, key=lambda name: CASES[name].needs_marlin):
            if not (CASES[name].needs_marlin and without_marlin()):
                case, folder = CASES[name], tmp_path_factory.mktemp(name)
                reference = write(folder, case)
                sides = [pool.submit(run, folder, case, side) for side in ("stock", "ours")]
                runs[name] = reference, *sides
        yield runs


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_our_kernels_run_and_err_within_a_tenth_of_stock(started, name):
    if CASES[name].needs_marlin and (reason := without_marlin()):
        pytest.skip(f"stock needs Marlin, and this vLLM's does not run here: {reason}")
    reference, *sides = started[name]
    stock, ours = (side.result() for side in sides)
    stock_error, our_error = (typical_error(reference, side["requests"]) for side in (stock, ours))
    print(f"{name}: {our_error:.4f}, against stock's {stock_error:.4f}; in use: {ours['kernels']}")
    assert not stock["kernels"]
    assert CASES[name].kernels <= set(ours["kernels"])
    assert stock_error < typical_error(reference, stock["requests"], shift=1) / 2
    assert our_error <= 1.1 * stock_error


@cpu_only
@pytest.mark.slow
@pytest.mark.parametrize("model", ["dense Qwen3.5", "Qwen3-Next"])
def test_the_same_job_on_stock_kernels(tmp_path, model):
    from tests.serving.test_parallel_layouts import TOLERANCE

    if importlib.util.find_spec("vllm._C_AVX2") is None:
        pytest.skip("needs vLLM's CPU extension")
    case = Case(model, "bf16", set())
    reference, result = write(tmp_path, case), run(tmp_path, case, "stock", [3])
    assert not result["kernels"]
    assert typical_error(reference, result["requests"]) < TOLERANCE
    assert typical_error(reference, result["requests"], shift=1) > 10 * TOLERANCE
