"""Where graft keeps things in an install. Paths are relative to the folder that holds `vllm/`."""

STATE_FORMAT = 1

RUNTIME_DIR = "vllm/_graft"
STATE_FILE = f"{RUNTIME_DIR}/state.json"
ORIGINALS_DIR = f"{RUNTIME_DIR}/originals"

# Outside RUNTIME_DIR, because a revert removes that folder while its journal is still needed.
TRANSACTION_DIR = "vllm/.graft-transaction"
JOURNAL_FILE = f"{TRANSACTION_DIR}/journal.json"

# On a server. Under /v1, so that vLLM's API key guards it.
ROUTE = "/v1/graft"

# The extra dot makes the name one that no import statement can reach.
KEPT_SUFFIX = ".stock.py"


def kept_path(module_path: str) -> str:
    """Where the stock source of an overridden module is kept."""
    return module_path.removesuffix(".py") + KEPT_SUFFIX


def module_name(path: str) -> str | None:
    """The name that imports this file, if one does."""
    parts = path.removesuffix(".py").removesuffix("/__init__").split("/")
    importable = path.endswith(".py") and all(part.isidentifier() for part in parts)
    return ".".join(parts) if importable else None
