"""Where graft keeps things in an install. Paths are relative to the folder that holds `vllm/`."""

from .extension import KEPT_SUFFIX as KEPT_SUFFIX
from .extension import kept_path as kept_path

STATE_FORMAT = 2
# Format 2 only adds fields, to the state and to the journal.
READABLE_FORMATS = (1, STATE_FORMAT)

RUNTIME_DIR = "vllm/_graft"
STATE_FILE = f"{RUNTIME_DIR}/state.json"
ORIGINALS_DIR = f"{RUNTIME_DIR}/originals"

# In the dist-info of each other distribution that a kit changes: its own state and originals.
NEIGHBOUR_DIR = "graft"
# In such a package, if an override extends one of its modules.
NEIGHBOUR_LOADER = "_graft.py"

# Outside RUNTIME_DIR, because a revert removes that folder while its journal is still needed.
TRANSACTION_DIR = "vllm/.graft-transaction"
JOURNAL_FILE = f"{TRANSACTION_DIR}/journal.json"

# On a server. Under /v1, so that vLLM's API key guards it.
ROUTE = "/v1/graft"


def module_name(path: str) -> str | None:
    """The name that imports this file, if one does."""
    parts = path.removesuffix(".py").removesuffix("/__init__").split("/")
    importable = path.endswith(".py") and all(part.isidentifier() for part in parts)
    return ".".join(parts) if importable else None
