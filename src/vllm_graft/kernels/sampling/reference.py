"""The distribution that the sampling kernel draws from, in FP64."""

import torch

from vllm_graft.kernels.sampling.launcher import Settings, Step


def distribution_reference(
    logits: torch.Tensor, step: Step, settings: Settings, row: int
) -> torch.Tensor:
    """Penalties, temperature, min-p, top-k, then top-p. Of equal logits the lower token is first.

    Verifying a draft leaves a row's distribution as it is.
    """
    own = Settings(*(table[int(step.slots[row])] for table in settings))
    values = logits[row].double()
    values = values.where(~values.isnan(), -torch.inf)
    every_token = torch.arange(len(values), device=values.device)

    drafts = step.tokens[step.inputs[row + 1 - int(step.ordinals[row]) : row + 1]]
    counts = own.output_counts + (every_token[:, None] == drafts).sum(1)
    is_in_prompt = (own.prompt_bits[every_token // 32] >> every_token % 32 & 1).bool()
    repeated = torch.where(values > 0, values / own.repetition, values * own.repetition)
    values = torch.where(is_in_prompt | (counts > 0), repeated, values)
    values = values - own.frequency.double() * counts - own.presence.double() * (counts > 0)

    values, order = values.sort(descending=True, stable=True)
    if own.temperature == 0:
        return (every_token == order[0]).double()
    weights = ((values - values[0]) / own.temperature).exp()
    weights[weights < own.min_p] = 0
    weights[int(own.top_k) :] = 0
    if own.top_p < 1:
        weights[weights.cumsum(0) - weights >= own.top_p * weights.sum()] = 0
    return torch.zeros_like(weights).scatter(0, order, weights / weights.sum())
