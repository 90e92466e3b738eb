"""A projection of a few tokens by block-FP8 or BF16 weights."""
