"""Takes one real layer through the steps of vLLM's runner: block moves, metadata and cursors."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from vllm.config import CUDAGraphMode
from vllm.forward_context import set_forward_context
from vllm.models.qwen3_5.nvidia.model import Qwen3_5MoeForConditionalGeneration as Model
from vllm.v1.attention.backends.gdn_attn import GDNAttentionBackend
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheGroup
from vllm.v1.worker.gpu.model_states import default
from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridModelState
from vllm.v1.worker.utils import AttentionGroup

from scripts.harness.gated_delta_layer import bind_pages
from scripts.harness.inputs import gated_delta_inputs, relative_error
from tests.kernels.checks import assert_rows_close
from tests.kernels.test_gated_delta import STATE_ERROR, requests_on
from tests.kernels.test_gated_delta_prefill import ROUNDINGS, assert_outputs_close
from vllm_graft.adapters import gated_delta, gated_delta_prefill
from vllm_graft.kernels.gated_delta.layer import Cache
from vllm_graft.kernels.gated_delta.reference import current_state, gated_delta_reference

BLOCK, BLOCKS, REQUESTS = 8, 4, 2


class Runner:
    """Each request has blocks of its own, in pages that hold what another has left there."""

    def __init__(self, layer):
        self.layer, self.device, config = layer, layer.A_log.device, layer.vllm_config
        self.weights = gated_delta.weights_of(layer)
        config.cache_config.mamba_block_size = BLOCK
        self.pages = bind_pages(layer, 1 + REQUESTS * BLOCKS, byte=0x41)
        self.table = 1 + self.integers(range(REQUESTS * BLOCKS)).view(REQUESTS, BLOCKS)
        self.batch_table = torch.zeros_like(self.table)

        own = layer.get_kv_cache_config(config)
        self.cache_config = KVCacheConfig(
            len(self.pages), [], [KVCacheGroup.from_layers({layer.prefix: own})]
        )
        self.group = AttentionGroup(GDNAttentionBackend, [layer.prefix], own.spec, 0)
        self.group.create_metadata_builders(config, self.device)
        with pytest.MonkeyPatch.context() as patch:  # One layer has no positions.
            patch.setattr(default, "get_rope_state", lambda *_, **__: None)
            self.state = MambaHybridModelState(config, Model, None, self.device)
        tables = SimpleNamespace(
            block_tables=[SimpleNamespace(gpu=self.table)], input_block_tables=[self.batch_table]
        )
        self.state.initialize_kv_cache(self.cache_config, tables)
        self.computed, self.prompts = np.zeros((2, REQUESTS), np.int32)
        self.exact, self.history = {}, {}

    def integers(self, values):
        return torch.tensor(list(values), dtype=torch.int32, device=self.device)

    def add(self, request, prompt, hit=None):
        """With a hit, it starts from another request's first so many tokens, in a shared block."""
        source, tokens = hit or (request, 0)
        self.table[request, : tokens // BLOCK] = self.table[source, : tokens // BLOCK]
        conv, state = (part[:2].double() * 0 for part in self.layer.kv_cache[:2])
        self.exact[request] = copy(self.history[source, tokens] if hit else Cache(conv, state))
        self.computed[request], self.prompts[request] = tokens, prompt
        self.state.add_request(request, SimpleNamespace(num_computed_tokens=tokens))

    def step(self, *rows, replayed=False):
        """A row is a request and its tokens, then with drafts how many tokens are accepted."""
        batch = self.batch(rows)
        self.batch_table[: len(rows)] = self.table[batch.idx_mapping]
        tables = (self.batch_table[: len(rows)],)
        self.state.preprocess_state(batch, tables, self.cache_config, self.integers(self.computed))
        note = self.state._replayssm_query_start_loc
        metadata = self.state.prepare_attn(
            batch, CUDAGraphMode.NONE, tables, [None], [[self.group]], self.cache_config
        )
        if replayed:  # The launches happen, and the Python does not.
            self.state._replayssm_query_start_loc = note
        qkvz, ba = gated_delta_inputs(self.weights, batch.num_tokens)
        out = torch.full_like(qkvz[:, self.weights.channels :], torch.nan).contiguous()
        with set_forward_context(metadata, self.layer.vllm_config):
            gated_delta_prefill.mix(self.layer, qkvz, ba, out)

        self.computed[[row[0] for row in rows]] += [row[-1] for row in rows]
        sampled = self.integers(row[2] if len(row) > 2 else 1 for row in rows)
        self.state.postprocess_state(batch.idx_mapping, sampled, self.integers(self.computed))
        for row, *parts in zip(
            rows, *(x.split([r[1] for r in rows]) for x in (qkvz, ba, out)), strict=True
        ):
            self.check(row, *parts)

    def batch(self, rows):
        requests, tokens = (np.array([row[n] for row in rows], np.int32) for n in (0, 1))
        starts, computed = np.insert(tokens.cumsum(dtype=np.int32), 0, 0), self.computed[requests]
        drafts = np.array([(row[1] - 1) * (len(row) > 2) for row in rows])
        in_prompt = computed < self.prompts[requests]
        return SimpleNamespace(
            num_reqs=len(rows),
            num_tokens=int(starts[-1]),
            idx_mapping=self.integers(requests).long(),
            query_start_loc=self.integers(starts),
            query_start_loc_np=starts,
            num_scheduled_tokens=tokens,
            num_draft_tokens_per_req=drafts,
            seq_lens=self.integers(computed + tokens),
            seq_lens_cpu_upper_bound=torch.from_numpy(computed + tokens),
            is_prefilling_np=in_prompt,
            prefill_runs_as_decode_np=in_prompt & (tokens - drafts == 1) & (computed > 0),
            max_query_len=None,
            mamba_prefill_checkpoints=None,
            dcp_local_seq_lens=None,
            positions=None,
            prompt_lens=None,
        )

    def check(self, row, qkvz, ba, out):
        """Against the plain recurrence, which takes over a prefill's state, as that is rounded."""
        request, kept, end = row[0], row[-1], int(self.computed[row[0]])
        exact, one, expected = self.exact[request], requests_on(self.device, [[1]]), []
        for token in range(len(out)):
            expected.append(
                gated_delta_reference(qkvz[[token]], ba[[token]], self.weights, exact, one)
            )
            if token < kept:
                self.history[request, end - kept + token + 1] = self.exact[request] = copy(exact)
        column = int(self.state._mamba_state_idx_gpu[request])
        state = current_state(gated_delta.cache_of(self.layer), int(self.table[request, column]))
        exact = self.exact[request] = copy(self.exact[request])
        if len(row) == 2 and (kept > 1 or end == 1):
            assert_outputs_close(out, torch.cat(expected))
            assert_rows_close(state.flatten(1), exact.state[1].flatten(1), ROUNDINGS)
            exact.state[1] = self.history[request, end].state[1] = state
        else:
            assert_rows_close(out, torch.cat(expected))
            assert relative_error(state, exact.state[1]) < STATE_ERROR


def copy(cache):
    return Cache(cache.conv.clone(), cache.state.clone())
