"""A patch kit for vLLM that cannot fail quietly."""

import sys

# An older Python would fail further on, with a traceback that does not name the cause.
if tuple(sys.version_info) < (3, 10):
    sys.exit(
        "error: graft needs Python 3.10 or later, and this is "
        + sys.version.split()[0]
        + "\nhint: run it with a newer Python, and pass --python with the one that runs vLLM"
    )
