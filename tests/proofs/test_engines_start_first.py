"""The order in which a real front end starts its engine and loads its tokenizer."""

import multiprocessing

import pytest


def engines():
    return [child for child in multiprocessing.active_children() if "EngineCore" in child.name]


def test_the_engine_is_on_its_way_and_a_failure_ends_it(tmp_path, monkeypatch):
    from vllm.v1.engine import async_llm

    from scripts.harness.standalone import engine_config

    def fail_to_load(_config):
        raise OSError(f"no tokenizer; engines: {len(engines())}")

    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    monkeypatch.setattr(async_llm, "renderer_from_config", fail_to_load)
    with pytest.raises(OSError, match="no tokenizer; engines: 1"):
        async_llm.AsyncLLM.from_vllm_config(engine_config(tmp_path, False, {}))
    assert not engines()
