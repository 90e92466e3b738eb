"""The whole MoE block for a small batch: router, experts, gated shared expert and sum."""
