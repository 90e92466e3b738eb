"""The only code that knows both vLLM's layers and our kernels.

An override calls an adapter's `extend` while its vLLM module is still being imported, so adapters
import vLLM's layers inside functions. Once weights are loaded, `binding` asks each adapter about
each layer: `covers` picks its layers, and `bind` moves one to our kernel or raises `Unsupported`.
It may return which batches the kernel takes in that layer, where those are not `BATCHES`.
"""
