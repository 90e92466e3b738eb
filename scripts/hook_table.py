"""Writes the architecture page's tables of hooks, from the `Symbol` declarations in the source."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from vllm_graft.runtime.seam import Symbol
from vllm_graft.symbols.needs import needs_of

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/architecture.md"
_PACKAGE = ROOT / "src/vllm_graft"
_BLOCK = re.compile(r"(<!-- hooks: (?!end )([\w/]+) -->\n).*?(?=<!-- hooks: end -->)", re.DOTALL)


def _wrapped(file: Path) -> Iterator[Symbol]:
    # The runtime imports `Symbol` by a relative name, which is known only at its installed path.
    path = file.relative_to(_PACKAGE.parent).as_posix().replace("vllm_graft/runtime", "vllm/_graft")
    for need in needs_of(file.read_bytes(), path):
        if need.verb == "declares" and need.symbol.wraps:
            yield need.symbol


def _names(symbol: Symbol) -> str:
    module, _, owner = symbol.name.partition(":")
    functions = ", ".join(f"`{name}`" for name in symbol.wraps.split())
    return f"`{owner or module.removeprefix('vllm.')}`: {functions}"


def hook_table(files: Iterable[Path]) -> str:
    lines = ["| File | What it wraps in vLLM |", "| --- | --- |"]
    for file in sorted(files):
        if hooks := "<br>".join(map(_names, _wrapped(file))):
            lines.append(f"| [{file.name}](../{file.relative_to(ROOT).as_posix()}) | {hooks} |")
    return "\n".join(lines) + "\n"


def with_hooks(page: str) -> str:
    """Each block names a folder of the package."""
    return _BLOCK.sub(lambda match: match[1] + hook_table((_PACKAGE / match[2]).glob("*.py")), page)


if __name__ == "__main__":
    PAGE.write_text(with_hooks(PAGE.read_text()))
