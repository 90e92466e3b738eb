"""Reads what a kit takes from vLLM, and looks for it in a release. It runs none of their code."""
