"""Scores the same answers with our attention kernels or without them, on a CPU engine."""

import itertools
import os
import random
import tempfile
from pathlib import Path

import torch
from vllm.v1.attention.backends import flash_attn
from vllm.v1.worker.cpu_worker import CPUWorker

from scripts.harness import geometry
from scripts.harness.attention_layer import on_flash_attention
from scripts.harness.engine import start_engine
from tests.kernels import emulator
from tests.serving.prefix_job import NARROW, VOCABULARY
from vllm_graft.adapters import fused_attention

_SHALLOW = {"layer_types": ["linear_attention", "full_attention"]}
_FEW_HEADS = {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
_ANSWER, _BLOCK = 6, 128


def _write_cache(key, value, key_cache, value_cache, slots, *_):
    (real,), rows = torch.where(slots >= 0), key_cache.shape[1]
    where = slots[real] // rows, slots[real] % rows
    key_cache[where], value_cache[where] = key[real], value[real]


def _attend(*, q, k, v, out, cu_seqlens_q, seqused_k, block_table, **_):
    for request, (first, end) in enumerate(itertools.pairwise(cu_seqlens_q.tolist())):
        tokens = torch.arange(int(seqused_k[request]))
        where = block_table[request, tokens // k.shape[1]].long(), tokens % k.shape[1]
        seen = tokens <= tokens[len(tokens) - (end - first) :, None]
        inputs = (part.float().transpose(0, 1) for part in (q[first:end], k[where], v[where]))
        attended = torch.nn.functional.scaled_dot_product_attention(*inputs, seen, enable_gqa=True)
        out[first:end] = attended.transpose(0, 1)


class Worker(CPUWorker):
    """It has FlashAttention's back end, with torch in the place of that back end's two kernels."""

    def load_model(self, *args, **kwargs):
        flash_attn.get_flash_attn_version = lambda **_: 2
        flash_attn.flash_attn_supports_quant_query_input = lambda: False
        flash_attn.reshape_and_cache_flash = _write_cache
        flash_attn.flash_attn_varlen_func = _attend
        with on_flash_attention():
            super().load_model(*args, **kwargs)
        emulator.load()
        self.launches = []
        fused_attention.note_launch = lambda _, layer: self.launches.append(layer.attn.layer_name)


class FusedWorker(Worker):
    def load_model(self, *args, **kwargs):
        super().load_model(*args, **kwargs)
        for owner in filter(None, (self.model_runner, self.model_runner.speculator)):
            for name, layer in owner.model.named_modules():
                if fused_attention.covers(name, layer):
                    fused_attention.bind(layer, self.vllm_config)


def scored_answers(is_fused, drafts):
    """The answers are forced to zeros. One of them crosses into a new block."""
    from vllm import SamplingParams

    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    sizes, draw = NARROW | _FEW_HEADS | _SHALLOW, random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        engine = start_engine(
            str(geometry.write_config(Path(folder), False, 2, VOCABULARY, **sizes)),
            [1],
            drafts,
            load_format="dummy",
            block_size=_BLOCK,
            max_model_len=512,
            max_num_seqs=2,
            max_logprobs=VOCABULARY,
            kv_cache_memory_bytes=2**26,
            gpu_memory_utilization=0.01,
            enforce_eager=True,
            worker_cls=f"{__name__}.{'FusedWorker' if is_fused else 'Worker'}",
        )
        engine.collective_rpc("refill_weights")
        (worker,) = engine.collective_rpc(lambda worker: worker)
        worker.launches.clear()
        prompts = [draw.choices(range(1, VOCABULARY), k=length) for length in (_BLOCK - 3, 2)]
        sampling = SamplingParams(
            temperature=0,
            max_tokens=_ANSWER,
            logprobs=VOCABULARY,
            logit_bias={0: 100},
            detokenize=False,
        )
        outputs = engine.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling)
    scores = [
        [[step[token].logprob for token in range(VOCABULARY)] for step in out.outputs[0].logprobs]
        for out in outputs
    ]
    return {"scores": scores, "layers": sorted(set(worker.launches))}
