"""vLLM's stateful Triton kernels behind one signature, each with a reference in PyTorch.

A step takes packed tokens, where each row's tokens start, and a row of state slots for each.
"""

import functools
import importlib.util
from types import SimpleNamespace
from unittest.mock import patch

from tests.proofs.support import DEVICE, changed_module, torch

SLOTS = 8


class _Stateful:
    SPECULATES = False

    def __init__(self, *state_shape: int):
        # A slot's worth of memory lies before the pool, where id -1 points.
        self.memory = torch.randn(1 + SLOTS, *state_shape)
        self.pool = self.memory[1:]
        self.pool[0] = torch.nan
        self.remember_state()

    def remember_state(self):
        self._before = self.memory.clone()

    def changed_slots(self) -> set[int]:
        same = self.memory.isclose(self._before, rtol=0, atol=0, equal_nan=True)
        return {slot for slot, state in enumerate(same, -1) if not state.all()}


class GatedDelta(_Stateful):
    """A token is a query, a key, two values, and two gates for each value head."""

    SIZE, HEADS = 16, 2
    WIDTH = (2 + HEADS) * SIZE + 2 * HEADS

    def __init__(self):
        super().__init__(self.HEADS, self.SIZE, self.SIZE)
        self.a_log, self.dt_bias = torch.randn(2, self.HEADS)

    def expected(self, tokens, slots, accepted=1):
        """One row's output, from the remembered state."""
        state, outputs = self._before[1 + slots[accepted - 1]], []
        q, k, v, a, b = (part[0] for part in self._split(tokens))
        q, k = (torch.nn.functional.normalize(x[:, 0], dim=-1) for x in (q, k))
        for t, decay in enumerate(self._log_decay(a).exp()):
            state = state * decay[:, None, None]
            update = (v[t] - (state * k[t]).sum(-1)) * b[t].sigmoid()[:, None]
            state = state + update[:, :, None] * k[t]
            outputs.append((state * q[t]).sum(-1).flatten() * self.SIZE**-0.5)
        return torch.stack(outputs)

    def _split(self, tokens):
        sizes = [self.SIZE, self.SIZE, self.HEADS * self.SIZE, self.HEADS, self.HEADS]
        q, k, v, a, b = (part.contiguous() for part in tokens[None].split(sizes, -1))
        return *(x.unflatten(-1, (-1, self.SIZE)) for x in (q, k, v)), a, b

    def _log_decay(self, a):
        return -self.a_log.exp() * torch.nn.functional.softplus(a + self.dt_bias)

    def _run(self, name, arguments, starts, slots, accepted):
        output, _ = getattr(_fla_ops(), name)(
            *arguments,
            initial_state=self.pool,
            cu_seqlens=starts,
            ssm_state_indices=slots,
            num_accepted_tokens=accepted,
            use_qk_l2norm_in_kernel=True,
        )
        return output[0].flatten(1)


class SigmoidGating(GatedDelta):
    SPECULATES = True

    def step(self, tokens, starts, slots, accepted=None):
        q, k, v, a, b = self._split(tokens)
        arguments = (self.a_log, a, b, self.dt_bias, q, k, v)
        name = "fused_sigmoid_gating_delta_rule_update"
        return self._run(name, arguments, starts, slots, accepted)


class Recurrent(GatedDelta):
    SPECULATES = True

    def step(self, tokens, starts, slots, accepted=None):
        q, k, v, a, b = self._split(tokens)
        arguments = (q, k, v, self._log_decay(a), b.sigmoid())
        return self._run("fused_recurrent_gated_delta_rule", arguments, starts, slots, accepted)


class PackedDecode(GatedDelta):
    """One token a row."""

    def step(self, tokens, starts, slots):
        qkv, a, b = tokens.split([self.WIDTH - 2 * self.HEADS, self.HEADS, self.HEADS], -1)
        output = torch.empty(len(tokens), 1, self.HEADS, self.SIZE)
        gates = (a, b, self.a_log, self.dt_bias)
        _fla_ops().fused_recurrent_gated_delta_rule_packed_decode(
            qkv, *gates, self.SIZE**-0.5, self.pool, output, slots[:, 0], True
        )
        return output.flatten(1)


class Conv(_Stateful):
    """The state is laid out as vLLM's is, token by token, with room for one draft."""

    WIDTH, TAPS = 24, 4

    def __init__(self):
        super().__init__(self.TAPS, self.WIDTH)
        self.weight = torch.randn(self.WIDTH, self.TAPS)
        self.state = self.pool.transpose(1, 2)

    def expected(self, tokens, slots, accepted=1):
        history = self._before[1 + slots[0], accepted - 1 :][: self.TAPS - 1]
        return (torch.cat([history, tokens]).unfold(0, self.TAPS, 1) * self.weight).sum(-1)


class ConvDecode(Conv):
    """One token a row."""

    def step(self, tokens, starts, slots):
        update = triton_conv().causal_conv1d_update
        return update(tokens.clone(), self.state, self.weight, conv_state_indices=slots[:, 0])


class ConvUpdate(Conv):
    SPECULATES = True

    def step(self, tokens, starts, slots, accepted):
        return triton_conv().causal_conv1d_update(
            tokens.clone(),
            self.state,
            self.weight,
            conv_state_indices=slots[:, 0],
            num_accepted_tokens=accepted,
            query_start_loc=starts,
            max_query_len=slots.size(1),
        )


class ConvPrefill(Conv):
    def step(self, tokens, starts, slots):
        from vllm.v1.attention.backends.utils import compute_causal_conv1d_metadata

        with torch.device("cpu"):
            plan = compute_causal_conv1d_metadata(starts.cpu(), device=tokens.device)
        metadata = SimpleNamespace(
            nums_dict=plan[0], batch_ptr=plan[1], token_chunk_offset_ptr=plan[2]
        )
        resumed = torch.ones(len(slots), dtype=torch.bool)
        arguments = (tokens.T, self.weight, None, self.state, starts, slots[:, 0], resumed)
        return triton_conv().causal_conv1d_fn(*arguments, activation=None, metadata=metadata).T


@functools.cache
def _fla_ops():
    kernels = changed_module("fused_recurrent")
    if DEVICE == "cpu":
        # The module binds tl.exp on import, before the interpreter swaps it for its own.
        kernels.exp = lambda x: kernels.tl.exp(x)
    return importlib.import_module(kernels.__package__)


@functools.cache
def triton_conv():
    """The module as it is on a GPU. On the CPU, its last lines may replace its launchers."""
    from vllm.platforms import current_platform

    name = "vllm.model_executor.layers.mamba.ops.causal_conv1d"
    spec = importlib.import_module(name).__spec__
    module = importlib.util.module_from_spec(spec)
    with patch.object(current_platform, "is_cpu", return_value=False):
        spec.loader.exec_module(module)
    if DEVICE == "cpu":
        module._causal_conv1d_fwd_kernel = _GridOnACopy(module._causal_conv1d_fwd_kernel)
    return module


class _GridOnACopy:
    """The prefill's grid function edits its arguments, and the interpreter would run with those."""

    def __init__(self, kernel):
        self.kernel = kernel

    def __getitem__(self, grid):
        return self.kernel[lambda arguments: grid(dict(arguments))]
