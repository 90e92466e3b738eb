"""Times `graft check` between two real vLLM wheels. Needs git, and no GPU."""

import argparse
import json
import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import zipfile
from collections import Counter
from pathlib import Path

from benchmarks.apply_speed import SOURCES, write_kit
from benchmarks.report import table

DIFFS, OVERRIDES = 40, 5
TARGET_SECONDS = 3


def write_overrides(kit: Path, site: Path, new: Path, patched: set[str], seed: int) -> None:
    """Copied modules, of those that the new release changes or lacks: the slow ones to judge."""
    with zipfile.ZipFile(new) as wheel:
        sizes = {entry.filename: entry.file_size for entry in wheel.infolist()}
    modules = {path.relative_to(site).as_posix(): path for path in site.glob("vllm/*/**/*.py")}
    changed = [
        n for n in sorted(modules.keys() - patched) if sizes.get(n) != modules[n].stat().st_size
    ]
    for name in random.Random(seed).sample(changed, min(OVERRIDES, len(changed))):
        override = kit / "vendor_overrides" / name
        override.parent.mkdir(parents=True, exist_ok=True)
        override.write_bytes(modules[name].read_bytes() + b"\nOVERRIDDEN = True\n")


def graft(*words: str | Path) -> tuple[dict, float, float]:
    """The command's JSON, and its wall and CPU seconds from the process's start."""
    environment = os.environ | {"PYTHONPATH": str(SOURCES), "PYTHONDONTWRITEBYTECODE": ""}
    command = [sys.executable, "-m", "vllm_graft", *words, "--json"]
    cpu, wall = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), time.perf_counter()
    run = subprocess.run(command, env=environment, stdout=subprocess.PIPE)
    wall = time.perf_counter() - wall
    cpu = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu
    report = json.loads(run.stdout)
    if "errors" in report or report["warnings"]:
        raise SystemExit(f"error: graft {words[0]} did not run in full")
    return report, wall, cpu


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.check_speed", description=__doc__)
    parser.add_argument("old", type=Path, help="the wheel that the kit is written for")
    parser.add_argument("new", type=Path, help="the wheel that it is checked against")
    parser.add_argument("--rounds", type=int, default=5, choices=range(1, 100), metavar="N")
    parser.add_argument("--seed", type=int, default=0, help="chooses the modules (default: 0)")
    options = parser.parse_args()
    if not all(map(zipfile.is_zipfile, (options.old, options.new))):
        parser.error("pass two wheels, as `pip download --no-deps vllm==RELEASE` saves them")

    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(options.old) as wheel:
        site, kit = Path(folder, "site"), Path(folder, "kit")
        wheel.extractall(site, [n for n in wheel.namelist() if n.endswith((".py", "/METADATA"))])
        patched = write_kit(kit, site, DIFFS, options.seed)
        write_overrides(kit, site, options.new, set(patched), options.seed)
        graft("pin", "--kit", kit, "--site", site)
        check = ("check", options.new, "--from", options.old, "--kit", kit)
        reports, wall, cpu = zip(*(graft(*check) for _ in range(options.rounds)), strict=True)

    report, median = reports[0], statistics.median(wall)
    row = [report["from"], report["release"], len(report["changes"])]
    row += [f"{seconds:.2f}" for seconds in (median, max(wall), statistics.median(cpu))]
    print(table(["From", "To", "Changes", "Median s", "Slowest s", "CPU s"], [row]))
    verdicts = Counter(change["verdict"] for change in report["changes"])
    print(", ".join(f"{number} {verdict}" for verdict, number in verdicts.most_common()))
    print(f"Target: under {TARGET_SECONDS} s")
    return 0 if median < TARGET_SECONDS else 1


if __name__ == "__main__":
    sys.exit(main())
