"""Finds vLLM, plans a kit in memory, and commits or reverts it as one transaction."""

from vllm_graft.install.locate import Install, find_install, install_at
from vllm_graft.install.operations import apply, revert
from vllm_graft.install.pin import pin
from vllm_graft.install.status import status

__all__ = ["Install", "apply", "find_install", "install_at", "pin", "revert", "status"]
