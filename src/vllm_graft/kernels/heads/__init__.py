"""What gated attention does to each head before and after the attention itself."""
