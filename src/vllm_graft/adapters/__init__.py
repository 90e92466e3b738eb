"""The only code that knows both vLLM's layers and our kernels.

An adapter imports nothing from vLLM. It declares what it wraps, matches or calls as `Symbol`s, and
gets it from them. Those named `_READS` declare attributes of objects that vLLM hands over.
An override calls an adapter's `extend` while its vLLM module is still being imported. Once weights
are loaded, `binding` offers each layer to the adapters that follow `protocol.Adapter`.
"""
