"""`graft warm`: starts a server once, and keeps what it compiled and tuned as a cache."""
