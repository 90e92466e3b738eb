"""Speed and accuracy of our kernels against stock vLLM. Run `python -m benchmarks --help`."""

from scripts import harness

# `benchmarks.inputs`, and the other modules that tests share, stay importable by their first names.
__path__ += harness.__path__
