"""What `make run`, the tests and the benchmarks share: real vLLM, random models and inputs."""
