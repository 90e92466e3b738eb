"""Our CUDA kernels. Each has a source, a launcher and a plain PyTorch reference.

Nothing here imports vLLM, and `build` does not import torch.
"""
