"""vLLM's scheduler and cache manager for Qwen3.6-35B-A3B, before a stand-in for the GPU.

The stand-in stores, in place of keys and states, a digest of the tokens that they were made from.
Whenever a request reads the cache, it must find the digest of its own tokens there.
"""

import itertools
import random
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from vllm import SamplingParams
from vllm.engine.arg_utils import EngineArgs
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup, MambaSpec
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from scripts.harness import geometry

BLOCK, UNIT = 1088, 64
FINE = {"prefix_match_unit": UNIT, "enable_mamba_shared_prefix_checkpoint": True}
STATE_GROUPS = (1, 2, 3)  # Group 0 is attention's.
VOCABULARY = 50_000


@dataclass
class Row:
    tokens: list[int]
    digests: list[int]  # Of each prefix, from the empty one on.
    tables: list[list[int]]
    computed: int
    column: int  # Where the running state lies.
    accepted: int = 0

    def append(self, tokens):
        for token in tokens:
            self.tokens.append(token)
            self.digests.append(hash((self.digests[-1], token)))


class Worker:
    """Moves keys and states between blocks as vLLM's model runner does."""

    def __init__(self, drafts):
        self.drafts, self.rows, self.memory = drafts, {}, {}
        self.draw = random.Random(0)

    def execute(self, step):
        self._update_tables(step)
        for block in step.new_block_ids_to_zero or ():
            self.memory[block] = {}
        copies = step.kv_cache_block_copies or ()
        self.memory |= {target: dict(self.memory[source]) for source, target in copies}
        names = list(step.num_scheduled_tokens)
        for name in names:  # No request may depend on a state that this step writes.
            self._read_state(self.rows[name])
        sampled = [self._forward(step, name) for name in names]
        for new in step.scheduled_new_reqs:
            self._read_keys(self.rows[new.req_id], new.num_computed_tokens)
        return ModelRunnerOutput(req_ids=names, sampled_token_ids=sampled)

    def _update_tables(self, step):
        for new in step.scheduled_new_reqs:
            tables, hit = [list(table) for table in new.block_ids], new.num_computed_tokens
            self.rows[new.req_id] = Row([], [0], tables, hit, (hit - 1) // BLOCK)
            self.rows[new.req_id].append(new.prefill_token_ids)
        running = step.scheduled_cached_reqs
        for name, blocks in zip(running.req_ids, running.new_block_ids, strict=True):
            for table, more in zip(self.rows[name].tables, blocks or (), strict=False):
                table += more

    def _read_state(self, row):
        for group in STATE_GROUPS if row.computed else ():
            found = self.memory.get(row.tables[group][row.column + row.accepted])
            assert found == {"state": row.digests[row.computed]}, "another prefix's state"

    def _key(self, row, position):
        """A drafter's key also depends on the next token."""
        return row.digests[position + 1 + bool(self.drafts)]

    def _read_keys(self, row, end):
        for position in range(end):
            found = self.memory[row.tables[0][position // BLOCK]].get(position % BLOCK)
            assert found == self._key(row, position), "another prefix's keys"

    def _store_state(self, row, block, length):
        assert block, "the null block is written"
        self.memory[block] = {"state": row.digests[length] if length <= row.computed else None}

    def _forward(self, step, name):
        row, drafts = self.rows[name], len(step.scheduled_spec_decode_tokens.get(name, ()))
        start, known = row.computed, len(row.tokens)
        end = start + step.num_scheduled_tokens[name]
        row.column, row.accepted = (end - 1) // BLOCK, self.draw.randint(0, drafts)
        row.computed = end - drafts + row.accepted
        while len(row.tokens) <= row.computed:
            row.append([row.digests[-1] % VOCABULARY])
        for position in range(start, row.computed):
            keys = self.memory.setdefault(row.tables[0][position // BLOCK], {})
            keys[position % BLOCK] = self._key(row, position)

        boundary = row.computed // BLOCK * BLOCK
        for group in STATE_GROUPS:
            table = row.tables[group]
            for draft in range(drafts + 1):
                self._store_state(row, table[row.column + draft], end - drafts + draft)
            if drafts and boundary > start:
                self._store_state(row, table[boundary // BLOCK - 1], boundary)
            planned = (step.mamba_prefill_checkpoints or {}).get(group, {}).get(name, ())
            for offset, block in zip(planned[::2], planned[1::2], strict=True):
                assert offset % UNIT == 0 and 0 < offset < end - start, "no kernel stores this"
                self._store_state(row, block, start + offset)
        if drafts and boundary > start and boundary // BLOCK - 1 == row.column:
            row.accepted = 0
        return row.tokens[known:]


def _cache_groups(drafts, checkpoints):
    keys = AttentionSpec(block_size=BLOCK, num_kv_heads=1, head_size=1, dtype=torch.float32)
    known = MambaManager.Params.__dataclass_fields__
    second = {"exports_block_checkpoint": checkpoints > 1}
    states = MambaManager.layer_config(
        MambaSpec(block_size=BLOCK, shapes=((1,),), dtypes=(torch.float32,)),
        enable_prefix_caching=True,
        num_speculative_blocks=drafts,
        num_prefill_checkpoint_blocks=1,
        prefill_checkpoint_alignment=UNIT,
        **{name: value for name, value in second.items() if name in known},
    )
    layers = [FullAttentionManager.layer_config(keys), *(states for _ in STATE_GROUPS)]
    return [KVCacheGroup.from_layers({str(i): layer}) for i, layer in enumerate(layers)]


class Server:
    """`checkpoints` is how many states the prefill kernel can store inside a sequence."""

    def __init__(self, drafts=0, checkpoints=2, blocks=1600, **flags):
        flags = {"max_num_batched_tokens": 8192, "max_num_seqs": 128} | flags
        if drafts:
            flags["speculative_config"] = {"method": "mtp", "num_speculative_tokens": drafts}
        with tempfile.TemporaryDirectory() as folder:
            config = EngineArgs(
                str(geometry.write_config(Path(folder), False, 4)),
                skip_tokenizer_init=True,
                language_model_only=True,
                enable_prefix_caching=True,
                block_size=BLOCK,
                **flags,
            ).create_engine_config()
            config.scheduler_config.async_scheduling = True  # As on a GPU.
            config.cache_config.num_gpu_blocks = blocks
            groups = _cache_groups(drafts, checkpoints)
            cache = KVCacheConfig(blocks, [], groups, prefix_cache_retention_interval=0)
            sizes = kv_cache_utils.resolve_kv_cache_block_sizes(cache, config)
            self.scheduler = AsyncScheduler(config, cache, StructuredOutputManager(config), *sizes)
        assert config.num_hash_lookahead_tokens == bool(drafts)
        kv_cache_utils.init_none_hash(sha256)
        self.hasher = kv_cache_utils.get_request_block_hasher(sizes[1], sha256, int(drafts > 0))
        self.worker, self.steps, self.hits = Worker(drafts), [], {}
        self.names, self.in_flight = map(str, itertools.count()), None

    def submit(self, prompt, answer=4, priority=0):
        sampling = SamplingParams(max_tokens=answer, ignore_eos=True)
        request = Request(
            next(self.names), prompt, sampling, None, priority=priority, block_hasher=self.hasher
        )
        self.scheduler.add_request(request)
        return request

    def step(self):
        """Each step is scheduled before the results of the last one are known."""
        step = self.scheduler.schedule()
        for new in step.scheduled_new_reqs:
            self.hits.setdefault(new.req_id, new.num_computed_tokens)
        self.steps.append(step)
        previous, self.in_flight = self.in_flight, (step, self.worker.execute(step))
        if previous:
            self.scheduler.update_from_output(*previous)

    def finish(self):
        while self.scheduler.has_requests() or self.in_flight[0].total_num_scheduled_tokens:
            self.step()

    def ask(self, prompt, answer=4):
        request = self.submit(prompt, answer)
        self.finish()
        return request

    def hit(self, prompt):
        return self.hits[self.ask(prompt).request_id]

    def chunks(self, request):
        """The sizes of the steps that computed its prompt."""
        name, sizes = request.request_id, []
        for step in self.steps:
            if self.hits[name] + sum(sizes) < request.num_prompt_tokens:
                sizes += filter(None, [step.num_scheduled_tokens.get(name)])
        return sizes
