"""Real traffic over HTTP, against stock vLLM, the best stock and ours."""
