"""One rank's routed experts, for tokens whose experts were chosen before they arrived."""
