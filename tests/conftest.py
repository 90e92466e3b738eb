"""Gives each marker its skip, and sets vLLM's environment before any test imports it."""

import importlib.util
import os

import pytest

from scripts.harness import host

host.configure_environment()


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    unmet = {}
    if host.device() != "hopper":
        unmet["gpu"] = "needs a Hopper GPU"
    if os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "on", "true", "yes"):
        unmet["network"] = "needs a download, and HF_HUB_OFFLINE is set"
    if importlib.util.find_spec("vllm") is None:
        unmet["vllm"] = "needs vLLM in this interpreter: run `make test`"
    for item in items:
        for marker, reason in unmet.items():
            if item.get_closest_marker(marker):
                item.add_marker(pytest.mark.skip(reason=reason))
