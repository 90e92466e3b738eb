"""A package, so that an installed `tests` cannot shadow the helpers in here."""
