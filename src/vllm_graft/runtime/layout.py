"""Where graft keeps things in an install. Paths are relative to the folder that holds `vllm/`."""

STATE_FORMAT = 1

RUNTIME_DIR = "vllm/_graft"
STATE_FILE = f"{RUNTIME_DIR}/state.json"
ORIGINALS_DIR = f"{RUNTIME_DIR}/originals"

# Outside RUNTIME_DIR, because a revert removes that folder while its journal is still needed.
TRANSACTION_DIR = "vllm/.graft-transaction"
JOURNAL_FILE = f"{TRANSACTION_DIR}/journal.json"

# The extra dot makes the name one that no import statement can reach.
KEPT_SUFFIX = ".stock.py"


def kept_path(module_path: str) -> str:
    """Where the stock source of an overridden module is kept."""
    return module_path.removesuffix(".py") + KEPT_SUFFIX
