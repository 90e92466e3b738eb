"""A gated-delta layer's decode step and prefill, from its projections to its normed output."""
