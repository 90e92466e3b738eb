"""Speed and accuracy of our kernels against stock vLLM. Run `python -m benchmarks --help`."""
