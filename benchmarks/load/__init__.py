"""Puts a server under mixed load through the `openai` client, and judges what it did."""
