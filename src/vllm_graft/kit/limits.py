"""How large a kit and its files may be. One diff can hold all that changed in vLLM 0.35.0."""

from vllm_graft.errors import refusal

MAX_BYTES = 32 << 20
# An override that graft compiles or parses: .py or .json.
MAX_SOURCE_BYTES = 4 << 20
# All of a kit's diffs and overrides, since a plan is made in memory.
MAX_KIT_BYTES = 256 << 20
MAX_HUNKS = 50_000
MAX_FILES = 10_000
MAX_NAME_LENGTH = 1024
# Over all the files that it edits, each as often as it is edited.
MAX_LINES_READ = 10_000_000
# Of two lines, in placing one file's hunks.
MAX_COMPARISONS = 10_000_000

SPLIT = "split it into smaller diffs, then run `graft apply`"


def require_size(size: int) -> None:
    if size > MAX_BYTES:
        raise refusal(f"it has {size:,} bytes, over the limit of {MAX_BYTES >> 20} MiB", SPLIT)


def require_counts(text: str) -> None:
    """Count by the marks that open hunks and files, which is far quicker than reading them."""
    end = "\n" if "\n" in text else "\r"
    files = max(text.count(f"{end}+++ "), text.count(f"{end}diff --git "))
    for number, limit, noun in (
        (text.count(f"{end}@@"), MAX_HUNKS, "hunks"),
        (files, MAX_FILES, "files"),
    ):
        if number > limit:
            raise refusal(f"it has {number:,} {noun}, over the limit of {limit:,}", SPLIT)
