"""A patch kit for vLLM that cannot fail quietly."""
