"""The time from starting `vllm serve` with empty caches to its first completion."""
