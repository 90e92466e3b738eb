"""Times graft's commands on a kit, and on one ten times as large. Needs pytest, and no vLLM."""

import argparse
import difflib
import sys
import tempfile
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.check_speed import graft
from benchmarks.report import table
from scripts.harness.stubs import with_runtime_symbols
from vllm_graft.install.record import Record

FACTOR, TARGET = 10, 12
COMMANDS = ("pin", "apply", "apply", "status", "status --all", "revert")
AUTHORING = ("check", "check, conflicts", "rebase", "add --from", "capture")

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


def function(number: int, first: int = 0, last: int = 0) -> str:
    """Its first and last values are far enough apart to merge, and near enough to be context."""
    return f"def compute_{number}():\n    a = {first}\n    b = a\n    return b + {last}\n"


def write_wheel(folder: Path, version: str, files: Files) -> Path:
    info = {f"vllm-{version}.dist-info/METADATA": f"Name: vllm\nVersion: {version}\n"}
    with zipfile.ZipFile(path := folder / f"vllm-{version}-py3-none-any.whl", "w") as wheel:
        for name, text in (files | info).items():
            wheel.writestr(name, text)
    return path


def measure_authoring(layout: str, count: int) -> list[float]:
    """The same for the commands that compare releases. Each starts from a fresh kit."""
    paths = [f"vllm/m{n}.py" for n in range(count)]

    def files(first: int = 0, last: int = 0) -> Files:
        own = {path: function(n, first, last) for n, path in enumerate(paths)}
        return with_runtime_symbols(own | {"vllm/__init__.py": ""})

    stock, fixed = files(), files(last=1)
    edits = [diff(path, stock[path], fixed[path]) for path in paths]
    diffs = ["".join(edits)] if layout == "one diff" else edits
    with tempfile.TemporaryDirectory() as name:
        folder, seconds = Path(name), []
        old = write_wheel(folder, "1.0.0", stock)
        drifted = write_wheel(folder, "1.1.0", files(first=1))
        conflicting = write_wheel(folder, "1.2.0", files(last=2))
        write_site(site := folder / "site", stock)
        write(site, fixed)
        write(folder, {"all.patch": "".join(edits)})
        commands: list[tuple[list[str | Path], list[str]]] = [
            (["check", drifted, "--from", old], diffs),
            (["check", conflicting, "--from", old], diffs),
            (["rebase", drifted, "--from", old], diffs),
            (["add", folder / "all.patch", "--release", drifted, "--from", old], []),
            (["capture", "edits", "--wheel", old], []),
        ]
        for number, (words, held) in enumerate(commands):
            kit = folder / f"kit{number}"
            (kit / "patches" / ("1.0.0" if held else "")).mkdir(parents=True)
            write(kit, {f"patches/{n:05}.patch": text for n, text in enumerate(held)})
            seconds.append(graft(*words, "--kit", kit, "--site", site)[2])
        return seconds


def measure_proofs(layout: str, count: int) -> list[float]:
    """The same for `prove`, pytest included, where each diff has a proof of its own."""
    stock = {f"vllm/m{n}.py": module(n) for n in range(count)}
    changes: Files = {}
    for n, path in enumerate(stock):
        tests = f"tests/test_{0 if layout == 'one test file' else n}.py"
        edit = diff(path, module(n), module(n, 1))
        changes[f"patches/{n:05}.patch"] = f"Proof: {tests}::test_{n}\n\n{edit}"
        changes[tests] = changes.get(tests, "") + (
            f"def test_{n}():\n    from vllm import m{n}\n"
            f"    assert m{n}.compute_something_{n}(0) == 1\n"
        )
    with tempfile.TemporaryDirectory() as folder:
        site, kit = Path(folder, "site"), Path(folder, "kit")
        write_site(site, stock)
        write(kit, changes)
        report, _, seconds = graft("prove", "--kit", kit, "--site", site)
    if [proof["verdict"] for proof in report["proofs"]] != ["proven"] * count:
        raise SystemExit("error: graft prove did not prove every change")
    return [seconds]


def compare(
    run: Callable[[Any, int], list[float]],
    cases: dict[str, Any],
    size: int,
    commands: Sequence[str],
) -> float:
    """Prints a table, and returns its largest ratio."""
    rows, worst = [], 0.0
    for name, case in cases.items():
        pairs = list(zip(run(case, size), run(case, size * FACTOR), strict=True))
        worst = max(worst, *(after / before for before, after in pairs))
        rows.append([name, *(f"{after:.2f} s, {after / before:.1f}x" for before, after in pairs)])
    print(table([f"{size * FACTOR:,}", *commands], rows), flush=True)
    return worst


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.growth", description=__doc__)
    parser.add_argument("--size", type=int, default=1000, help="of the smaller kit (default: 1000)")
    parser.add_argument(
        "--merges", type=int, default=100, help="the same where files are merged (default: 100)"
    )
    parser.add_argument("--proofs", type=int, default=100, help="the same for prove (default: 100)")
    options = parser.parse_args()
    if min(options.size, options.merges, options.proofs) < 1:
        parser.error("--size, --merges and --proofs must be at least 1")
    measure(new_files, 1)  # These compile graft's own bytecode.
    measure_authoring("one diff", 1)
    shapes = {shape.__name__.replace("_", " "): shape for shape in SHAPES}
    layouts = {layout: layout for layout in ("one diff", "a diff for each file")}
    tests = {layout: layout for layout in ("one test file", "a test file for each")}
    worst = max(
        compare(measure, shapes, options.size, COMMANDS),
        compare(measure_authoring, layouts, options.merges, AUTHORING),
        compare(measure_proofs, tests, options.proofs, ["prove"]),
    )
    print(f"{FACTOR} times the input takes {worst:.1f} times the CPU (target: at most {TARGET})")
    return 0 if worst <= TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
