"""Runs real vLLM servers for `make run`, `make serve` and the tests."""
