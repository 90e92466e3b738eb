"""The steps of scripts/patch_ops.sh, each run as `python -m vllm_graft.stage.<step>`."""
