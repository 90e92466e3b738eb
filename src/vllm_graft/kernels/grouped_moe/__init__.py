"""The whole block-FP8 MoE block for a large batch, as products over each expert's tokens."""
