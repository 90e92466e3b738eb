"""The best token of a vocabulary head, found in a 4-bit copy and confirmed in BF16."""
