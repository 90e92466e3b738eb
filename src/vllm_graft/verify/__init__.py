"""Compares a user's model with our kernels on and off: its log-probabilities and its speed."""
