"""The residual add and RMS norm in front of each block."""
