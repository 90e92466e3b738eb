"""A four-layer model's log-probabilities, stock and ours, against transformers in FP32."""

import random
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from scripts.harness import geometry
from scripts.harness.engine import has_comparable_layers, run_job, start_engine
from vllm_graft.kernels.matrix import Matrix

_LAYERS, _VOCABULARY = 4, 1024
_PROMPT_TOKENS = 40
# Uneven lengths shrink the batch from 7 to 1, so that most steps have padded rows.
_LENGTHS = (16, 24, 32, 40, 48, 56, 80)
# Four run at a time. Of those that join later, the short ones fit a piecewise CUDA graph.
_MIXED_PROMPTS = (63, 2600, 64, 65, 2, 3500, 1)


def measure_accuracy(
    is_fp8: bool, drafts: int = 0, stock_site: Path | None = None, mixed: bool = False
) -> dict[str, Any]:
    """Each side's mean absolute error, over the whole vocabulary at each decoded position.

    With `mixed`, prompts join requests that decode, and some resume from the prefix cache.
    """
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        reference = write_checkpoint(Path(folder), is_fp8)
        runs = {
            side: pool.submit(
                run_job,
                decode,
                side,
                stock_site,
                model=folder,
                drafts=drafts,
                kernels=side == "ours" and not drafts and not mixed,
                mixed=mixed,
            )
            for side in ("stock", "ours")
        }
        results = {side: run.result() for side, run in runs.items()}
    errors = {side: mean_error(reference, result["requests"]) for side, result in results.items()}
    cached = {side: [r["cached"] for r in result["requests"]] for side, result in results.items()}
    return {"logprob_error": errors, "kernels": results["ours"]["kernels"], "cached_tokens": cached}


def decode(model: str, drafts: int, kernels: bool, mixed: bool = False) -> dict[str, Any]:
    # Random drafts would all be rejected. Accepting half of them on purpose exercises rollback.
    acceptance = {
        "rejection_sample_method": "synthetic",
        "synthetic_acceptance_length": 1 + drafts / 2,
    }
    engine = start_engine(
        model,
        batches=[1, 4, 8] if mixed else [1, 8],
        drafts=drafts,
        draft_options=acceptance,
        max_model_len=4096 if mixed else 512,
        max_num_seqs=4 if mixed else 8,
        max_num_batched_tokens=4096 if mixed else 512,
        enable_prefix_caching=mixed or None,  # None: the release's default, off on 0.22.1.
        max_logprobs=_VOCABULARY,
        kv_cache_memory_bytes=2**29,
        gpu_memory_utilization=0.01,
    )
    draw = random.Random(0)
    if mixed:
        prompts = [draw.choices(range(_VOCABULARY), k=length) for length in _MIXED_PROMPTS]
        requests = _complete(engine, prompts)
        requests += _complete(engine, [request["tokens"] for request in requests])
    else:
        prompts = [draw.sample(range(_VOCABULARY), _PROMPT_TOKENS) for _ in _LENGTHS]
        requests = _complete(engine, prompts)
    compared: list[Any] = [[]]
    if kernels and has_comparable_layers():
        compared = engine.collective_rpc("compare_kernels", args=([1, 8, 32], False))
    return {"requests": requests, "kernels": compared[0]}


def _complete(engine: Any, prompts: list[list[int]]) -> list[dict[str, Any]]:
    from vllm import SamplingParams

    sampling = [
        SamplingParams(
            seed=n, max_tokens=n, logprobs=_VOCABULARY, ignore_eos=True, detokenize=False
        )
        for n in _LENGTHS
    ]
    outputs = engine.generate([{"prompt_token_ids": p} for p in prompts], sampling, use_tqdm=False)
    return [
        {
            "tokens": [*prompt, *output.outputs[0].token_ids],
            "cached": output.num_cached_tokens,
            "logprobs": [
                [step[token].logprob for token in range(_VOCABULARY)]
                for step in output.outputs[0].logprobs
            ],
        }
        for prompt, output in zip(prompts, outputs, strict=True)
    ]


@torch.no_grad()
def mean_error(reference: Any, requests: list[dict[str, Any]]) -> float:
    errors = []
    for request in requests:
        tokens = torch.tensor([request["tokens"][:-1]], device=reference.device)
        logits = reference(tokens, use_cache=False).logits[0, -len(request["logprobs"]) :]
        errors.append(logits.log_softmax(-1).cpu() - torch.tensor(request["logprobs"]))
    return float(torch.cat(errors).abs().mean())


@torch.no_grad()
def write_checkpoint(folder: Path, is_fp8: bool, vocabulary: int = _VOCABULARY) -> Any:
    """Returns a transformers model that holds exactly the checkpoint's values, in FP32."""
    import transformers
    from safetensors.torch import save_file

    geometry.write_config(folder, False, _LAYERS, vocabulary)
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = transformers.Qwen3_5MoeForConditionalGeneration(config).float().eval()
    geometry.refill(model)

    kept = {f"{module}.weight" for module in geometry.unquantized_modules(_LAYERS)}
    tensors: dict[str, torch.Tensor] = {}
    for name, weight in checkpoint_views(model):
        if is_fp8 and weight.dim() == 2 and name not in kept:
            stored = Matrix.quantize(weight)
            assert stored.scales is not None
            tensors |= {name: stored.values.cpu(), f"{name}_scale_inv": stored.scales.cpu()}
            weight.copy_(stored.dequantize(torch.float32))
        else:
            tensors[name] = weight.to("cpu", torch.bfloat16)
            weight.copy_(tensors[name])
    save_file(tensors | _draft_head(tensors), folder / "model.safetensors")
    geometry.write_config(folder, is_fp8, _LAYERS, vocabulary)
    torch.cuda.empty_cache()
    return model


def _draft_head(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """An MTP head made from the last layer. Its drafts do not change the log-probabilities."""
    last = f"model.language_model.layers.{_LAYERS - 1}."
    head = {
        name.replace(last, "mtp.layers.0."): tensor.clone()
        for name, tensor in tensors.items()
        if name.startswith(last)
    }
    gain = tensors["model.language_model.norm.weight"]
    for norm in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding"):
        head[f"mtp.{norm}.weight"] = gain.clone()
    return head | {"mtp.fc.weight": torch.eye(len(gain), dtype=gain.dtype).repeat(1, 2)}


def checkpoint_views(model: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """The language model's weights, with each expert's apart, as FP8 checkpoints store them."""
    for name, weight in model.named_parameters():
        experts, _, projection = name.rpartition(".")
        if experts.endswith(".experts"):
            parts = ["down"] if projection == "down_proj" else ["gate", "up"]
            for index, expert in enumerate(weight):
                for part, view in zip(parts, expert.chunk(len(parts)), strict=True):
                    yield f"{experts}.{index}.{part}_proj.weight", view
        elif ".visual." not in name:
            yield name, weight
