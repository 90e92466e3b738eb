"""One decode step of a gated-delta layer, from its projections to its normed output."""
