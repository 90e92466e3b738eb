"""The adapters for vLLM 0.22, which runs the model through torch.compile.

The compiled graph serves every batch size and is cached, so kernels are chosen only inside opaque
operators: vLLM's own for the MoE, and ours for gated delta. The other kernels would gain little
between Inductor's, so `runner` has vLLM capture its small decode graphs from the model's Python
instead, where `decoder` launches them as one overlapped chain.
"""
