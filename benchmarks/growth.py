"""Times graft's commands on a kit, and on one ten times as large. Needs no vLLM and no GPU."""

import argparse
import difflib
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks.check_speed import graft
from benchmarks.report import table
from vllm_graft.install.record import Record

FACTOR, TARGET = 10, 12
COMMANDS = ("pin", "apply", "apply", "status", "status --all", "revert")

Files = dict[str, str]


def module(number: int, value: int = 0) -> str:
    return f"def compute_something_{number}(argument):\n    return argument + {value}\n"


def diff(path: str, old: str, new: str) -> str:
    sides = (text.splitlines(keepends=True) for text in (old, new))
    return "".join(difflib.unified_diff(*sides, f"a/{path}" if old else "/dev/null", f"b/{path}"))


def new_files(count: int) -> tuple[Files, Files]:
    added = (diff(f"vllm/added/m{n}.py", "", module(n)) for n in range(count))
    return {}, {"patches/a.patch": "".join(added)}


def new_overrides(count: int) -> tuple[Files, Files]:
    return {}, {f"vendor_overrides/vllm/p{n}/__init__.py": module(n) for n in range(count)}


def pinned_overrides(count: int) -> tuple[Files, Files]:
    stock = {f"vllm/m{n}.py": module(n) for n in range(count)}
    extension = "from vllm._graft import run_stock\n\nrun_stock(globals())\n"
    return stock, {f"vendor_overrides/{path}": extension for path in stock}


def diffs_to_a_neighbour(count: int) -> tuple[Files, Files]:
    stock = {f"flashinfer/m{n}.py": module(n) for n in range(count)}
    edits = (diff(path, module(n), module(n, 1)) for n, path in enumerate(stock))
    return stock, {f"patches/{n:05}.patch": edit for n, edit in enumerate(edits)}


def hunks_in_one_file(count: int) -> tuple[Files, Files]:
    hunks = (f"@@ -{2 * n + 1},2 +{2 * n + 1},2 @@\n" for n in range(count))
    edits = (diff("", module(n), module(n, 1)).split("@@\n")[1] for n in range(count))
    body = "".join(header + edit for header, edit in zip(hunks, edits, strict=True))
    stock = {"vllm/long.py": "".join(map(module, range(count)))}
    return stock, {"patches/a.patch": f"--- a/vllm/long.py\n+++ b/vllm/long.py\n{body}"}


SHAPES = (new_files, new_overrides, pinned_overrides, diffs_to_a_neighbour, hunks_in_one_file)


def write(root: Path, files: Files) -> None:
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def write_site(site: Path, stock: Files) -> None:
    for name in ("vllm", "flashinfer"):
        files = {path: text for path, text in stock.items() if path.startswith(f"{name}/")}
        info = f"{name}-1.0.0.dist-info"
        files |= {f"{name}/__init__.py": "", f"{info}/METADATA": "Version: 1.0.0\n"}
        record = Record([]).with_files({path: text.encode() for path, text in files.items()})
        write(site, files | {f"{info}/RECORD": record.decode()})


def measure(shape: Callable[[int], tuple[Files, Files]], count: int) -> list[float]:
    """The CPU seconds of each command in turn, process start included."""
    with tempfile.TemporaryDirectory() as folder:
        site, kit = Path(folder, "site"), Path(folder, "kit")
        stock, changes = shape(count)
        write_site(site, stock)
        write(kit, changes)
        return [graft(*words.split(), "--kit", kit, "--site", site)[2] for words in COMMANDS]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.growth", description=__doc__)
    parser.add_argument("--size", type=int, default=1000, help="of the smaller kit (default: 1000)")
    options = parser.parse_args()
    if options.size < 1:
        parser.error("--size must be at least 1")
    measure(new_files, 1)  # Compiles graft's own bytecode.
    rows, worst = [], 0.0
    for shape in SHAPES:
        small, large = (measure(shape, options.size * factor) for factor in (1, FACTOR))
        pairs = list(zip(small, large, strict=True))
        worst = max(worst, *(after / before for before, after in pairs))
        cells = (f"{after:.2f} s, {after / before:.1f}x" for before, after in pairs)
        rows.append([shape.__name__.replace("_", " "), *cells])
    print(table([f"{options.size * FACTOR:,}", *COMMANDS], rows))
    print(f"\n{FACTOR} times the input takes {worst:.1f} times the CPU (target: at most {TARGET})")
    return 0 if worst <= TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
