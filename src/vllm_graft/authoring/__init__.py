"""Tools for the people who write a kit. They may start vLLM; the rest of graft never does."""
