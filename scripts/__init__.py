"""A package, so that an installed `scripts` cannot shadow the harness."""
