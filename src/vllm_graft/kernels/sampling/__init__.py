"""The choice of each next token from the logits, and the verification of drafts."""
