"""A compiled 0.22.1 engine on the CPU, with our kernels emulated, against transformers."""

import importlib.util
import json
import os
import subprocess
import sys

import pytest

from scripts.harness import host
from tests.v0_22.engine_job import FORCED

pytestmark = pytest.mark.vllm("0.22.1")

# Cache blocks of 32 tokens, two groups of recurrent states, and no tie between experts.
_SHAPE = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
    "num_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
    "mtp_num_hidden_layers": 1,
}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    if host.device() != "cpu" or importlib.util.find_spec("vllm._C_AVX2") is None:
        pytest.skip("needs vLLM's CPU extension; on a GPU, test_whole_model.py runs the adapters")
    from scripts.harness.tiny_model import build_tiny_model

    folder = build_tiny_model(tmp_path_factory.mktemp("model"), **_SHAPE)
    add_drafter(folder / "model.safetensors")
    return folder


def add_drafter(path):
    """transformers has none. This one's layer is a copy of the model's last."""
    import torch
    from safetensors.torch import load_file, save_file

    weights, last = load_file(path), "model.language_model.layers.2."
    drafter = {
        name.replace(last, "mtp.layers.0."): weight.clone()
        for name, weight in weights.items()
        if name.startswith(last)
    }
    for norm in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding"):
        drafter[f"mtp.{norm}.weight"] = torch.zeros(256, dtype=torch.bfloat16)
    drafter["mtp.fc.weight"] = torch.eye(256, 512, dtype=torch.bfloat16)
    save_file(weights | drafter, path, {"format": "pt"})


def run(job, checkpoint, scratch, backend="eager", is_async=True):
    result, arguments = scratch / "result.json", json.dumps([str(checkpoint), backend, is_async])
    subprocess.run(
        [sys.executable, "-m", "tests.v0_22.engine_job", job, arguments, result],
        env=os.environ | {"VLLM_GRAFT_KERNELS": "require", "VLLM_CACHE_ROOT": str(scratch)},
        check=True,
    )
    return json.loads(result.read_text())


def assert_matches_transformers(checkpoint, outputs):
    from scripts.harness.tiny_model import reference_logprobs

    for output in outputs:
        rows = reference_logprobs(checkpoint, output["prompt"] + output["tokens"])
        errors = [
            abs(logprob - row[token].item())
            for row, step in zip(
                rows[len(output["prompt"]) - 1 : -1], output["logprobs"], strict=True
            )
            for token, logprob in step
        ]
        assert max(errors) < 0.02  # Logits near 1 round to BF16 by up to 0.004 each.


@pytest.fixture(scope="module")
def decoded(checkpoint, tmp_path_factory):
    return run("decode", checkpoint, tmp_path_factory.mktemp("run"))


def test_compiled_prefill_and_chained_decode_match_transformers(checkpoint, decoded):
    assert_matches_transformers(checkpoint, decoded["first"])


def test_the_compiled_graph_runs_our_moe_and_prefill_and_decode_runs_every_kernel(decoded):
    launches, steps = decoded["launches"], len(decoded["first"][0]["tokens"]) - 1
    compiled = {name.split()[1]: count for name, count in launches.items() if "compiled" in name}
    assert compiled == dict.fromkeys(("linear", "moe_route", "moe_up", "moe_down"), 3)
    assert launches["between gated_delta_prefill"] == 2
    per_step = {"norm": 7, "gated_delta": 2, "rotate_heads": 1, "gate_heads": 1, "moe_down": 3}
    assert {kernel: launches[f"python {kernel}"] / steps for kernel in per_step} == per_step


def test_reused_inputs_give_the_same_bits(decoded):
    # Of eight decode steps, the first, two after a request ends and one at a new block are stock's.
    assert decoded["steps_reused"] == 4
    assert decoded["reusing"] == decoded["first"]
    assert not decoded["reuses_on_cpu_attention"]


def test_a_prompt_resumes_from_the_state_that_our_kernel_cached(checkpoint, decoded):
    assert decoded["resumed"][0]["cached"] == 32
    assert_matches_transformers(checkpoint, decoded["resumed"])


def assert_joined(checkpoint, joined):
    assert joined["launches"]["between gated_delta"] == 2
    assert joined["launches"]["between gated_delta_prefill"] == 4
    assert_matches_transformers(checkpoint, joined["outputs"])


def test_a_prompt_joins_a_request_that_decodes(checkpoint, decoded):
    assert_joined(checkpoint, decoded["joined"])


@pytest.fixture(scope="module")
def drafted(checkpoint, tmp_path_factory):
    # The CPU's runner does not correct lengths for rejected drafts under asynchronous scheduling.
    return run("draft", checkpoint, tmp_path_factory.mktemp("run"), is_async=False)


@pytest.mark.slow
def test_drafts_are_accepted_and_rolled_back(checkpoint, drafted):
    assert_matches_transformers(checkpoint, drafted["first"] + drafted["accepting"])
    assert drafted["accepting"][0]["tokens"] == drafted["first"][0]["tokens"]
    assert drafted["steps"] <= 6
    assert drafted["launches"]["compiled moe_down"] > drafted["launches"]["python gated_delta"] > 0


@pytest.mark.slow
def test_a_prompt_joins_a_request_with_drafts(checkpoint, drafted):
    assert_joined(checkpoint, drafted["joined"])


@pytest.mark.slow
def test_verify_forces_tokens_among_drafts(checkpoint, drafted):
    assert [output["tokens"] for output in drafted["forced"]] == [FORCED, FORCED]
    assert_matches_transformers(checkpoint, drafted["forced"])


@pytest.mark.slow
def test_inductor_compiles_the_graph_and_a_second_start_loads_it(checkpoint, tmp_path):
    for from_cache in (0, 1):
        result = run("decode", checkpoint, tmp_path, "inductor", is_async=False)
        assert result["loaded_from_cache"] == from_cache
        assert result["launches"]["compiled moe_down"] == 3
        assert_matches_transformers(checkpoint, result["first"])
        assert_joined(checkpoint, result["joined"])
        assert result["steps_reused"] and result["reusing"] == result["first"]
