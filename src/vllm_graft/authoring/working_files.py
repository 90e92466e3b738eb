"""Tells a person's edits in a tree from what tools leave there."""

from vllm_graft.kit.ignored import is_litter

__all__ = ["is_litter"]
