"""Reads a kit: its overrides, diffs, headers, order and lock. Writes nothing."""

from vllm_graft.kit.digest import digest_of, kit_digest
from vllm_graft.kit.model import Change, Diff, Header, Kit, Override
from vllm_graft.kit.reader import default_kit, is_kit, read_kit, shipped_kit
from vllm_graft.kit.stack import Stack, read_stack

__all__ = [
    "Change",
    "Diff",
    "Header",
    "Kit",
    "Override",
    "Stack",
    "default_kit",
    "digest_of",
    "is_kit",
    "kit_digest",
    "read_kit",
    "read_stack",
    "shipped_kit",
]
