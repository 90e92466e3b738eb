"""The adapters for vLLM 0.22, which runs the model through torch.compile.

The compiled graph serves every batch size and is cached, so it stays exactly stock's. Our MoE
kernels run inside the opaque operator that it already has. The others would gain little between
Inductor's kernels, so `runner` has vLLM capture its small decode graphs from the model's Python
instead, where `decoder` launches them as one overlapped chain.
"""
