"""Run by test_real_vllm.py: configures an engine without vllm_graft, and prints what it saw."""

import json
import os
import sys

sys.modules["vllm_graft"] = None  # Makes any import of it fail.


def main(model: str) -> None:
    import vllm

    def configure():
        return vllm.EngineArgs(model=model, skip_tokenizer_init=True).create_engine_config()

    def cache_key() -> list[str]:
        if vllm.__version__.startswith("0.10."):
            return [vllm.envs.compute_hash(), config.compute_hash()]
        from vllm.compilation.caching import aot_compile_hash_factors

        return aot_compile_hash_factors(config)[:2]

    configure()
    config = configure()
    seen = {"expert_parallel": config.parallel_config.enable_expert_parallel, "key": cache_key()}
    os.environ["VLLM_GRAFT_KERNELS"] = "require"
    seen["key_with_other_kernels"] = cache_key()
    os.environ["VLLM_GRAFT_KERNELS"] = "sometimes"
    try:
        configure()
    except ValueError as error:
        seen["bad_value"] = str(error)
    print(json.dumps(seen))


if __name__ == "__main__":
    main(sys.argv[1])
