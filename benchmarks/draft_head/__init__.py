"""The draft-head kernel: its speed, and how often it finds the exact token."""
