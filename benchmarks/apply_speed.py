"""Times `graft apply` against `quilt push -a` on a real vLLM wheel. Needs quilt, and no GPU."""

import argparse
import difflib
import json
import os
import random
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import zipfile
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.report import table

SOURCES = Path(__file__).absolute().parents[1] / "src"
FEW, MANY = 20, 200
HUNKS = 3
# A shorter module has no room for three separate hunks.
SHORTEST_MODULE = 100


@dataclass
class Contender:
    """A command that applies a kit, one that takes it off again, and the seconds of each run."""

    forward: list[str]
    back: list[str]
    environment: dict[str, str]
    wall: list[float] = field(default_factory=list)
    cpu: list[float] = field(default_factory=list)

    def run(self, site: Path, expected: dict[str, str]) -> tuple[float, float]:
        """Wall and CPU seconds from the process's start to its end, children included."""
        options = {"cwd": site, "env": os.environ | self.environment, "stdout": subprocess.DEVNULL}
        cpu, wall = _children_cpu(), time.perf_counter()
        subprocess.run(self.forward, check=True, **options)
        wall, cpu = time.perf_counter() - wall, _children_cpu() - cpu
        for path, text in expected.items():
            if (site / path).read_text("utf-8") != text:
                raise SystemExit(f"error: {' '.join(self.forward)} left the wrong {path}")
        subprocess.run(self.back, check=True, **options)
        return wall, cpu


def write_kit(kit: Path, site: Path, count: int, seed: int) -> dict[str, str]:
    """Write diffs to `count` modules drawn at random. Returns what each module should become."""
    modules = sorted(path for path in site.glob("vllm/**/*.py") if path.parent != site / "vllm")
    rng = random.Random(seed)
    rng.shuffle(modules)
    (kit / "patches").mkdir(parents=True)
    expected: dict[str, str] = {}
    for module in modules:
        path = module.relative_to(site).as_posix()
        old = module.read_text("utf-8").splitlines(keepends=True)
        new = _edited(old, rng) if len(old) >= SHORTEST_MODULE else old
        diff = list(difflib.unified_diff(old, new, f"a/{path}", f"b/{path}"))
        if sum(line.startswith("@@") for line in diff) == HUNKS:
            (kit / f"patches/{len(expected):03}.patch").write_text("".join(diff), "utf-8")
            expected[path] = "".join(new)
        if len(expected) == count:
            break
    (kit / "patches/series").write_text("".join(f"{n:03}.patch\n" for n in range(count)))
    return expected


def _edited(lines: list[str], rng: random.Random) -> list[str]:
    """Put a statement ahead of three `return`s."""
    returns = [index for index, line in enumerate(lines) if line.lstrip().startswith("return ")]
    edited = list(lines)
    for index in sorted(rng.sample(returns, min(HUNKS, len(returns))), reverse=True):
        edited.insert(index, f"{lines[index].partition('return')[0]}patched = {index}\n")
    return edited


def contenders(kit: Path, site: Path, scratch: Path) -> dict[str, Contender]:
    graft = [sys.executable, "-m", "vllm_graft"]
    quilt = ["quilt", "--quiltrc=-"]
    return {
        # With bytecode for graft itself, as pip leaves it.
        "graft": Contender(
            [*graft, "apply", "--kit", str(kit), "--site", str(site)],
            [*graft, "revert", "--site", str(site)],
            {"PYTHONPATH": str(SOURCES), "PYTHONDONTWRITEBYTECODE": ""},
        ),
        "quilt": Contender(
            [*quilt, "push", "-a", "-q"],
            [*quilt, "pop", "-a", "-q"],
            {"QUILT_PATCHES": str(kit / "patches"), "QUILT_PC": str(scratch / f"{kit.name}.pc")},
        ),
    }


def measure(site: Path, scratch: Path, count: int, rounds: int, seed: int) -> dict[str, dict]:
    """Medians in milliseconds. The tools take turns, so a busy machine slows both."""
    kit = scratch / f"kit-{count}"
    expected = write_kit(kit, site, count, seed)
    tools = contenders(kit, site, scratch)
    for tool in tools.values():
        tool.run(site, expected)
    for _ in range(rounds):
        for tool in tools.values():
            wall, cpu = tool.run(site, expected)
            tool.wall.append(wall)
            tool.cpu.append(cpu)
    return {
        name: {"wall_ms": _median_ms(tool.wall), "cpu_ms": _median_ms(tool.cpu)}
        for name, tool in tools.items()
    }


def _median_ms(seconds: list[float]) -> int:
    return round(1000 * statistics.median(seconds))


def _children_cpu() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.apply_speed", description=__doc__)
    parser.add_argument("wheel", type=Path, help="as `pip download --no-deps vllm` saves it")
    parser.add_argument("--rounds", type=int, default=5, help="runs of each tool (default: 5)")
    parser.add_argument("--seed", type=int, default=0, help="chooses the modules (default: 0)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures there")
    options = parser.parse_args()
    if not shutil.which("quilt"):
        parser.error("quilt is missing: run `sudo apt-get install quilt`")
    if not zipfile.is_zipfile(options.wheel):
        parser.error(f"{options.wheel} is not a wheel")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")

    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(options.wheel) as wheel:
        scratch = Path(folder)
        wheel.extractall(scratch / "site")
        os.sync()
        results = {
            count: measure(scratch / "site", scratch, count, options.rounds, options.seed)
            for count in (FEW, MANY)
        }
    rows = (
        [str(count), name, str(times["wall_ms"]), str(times["cpu_ms"])]
        for count, tools in results.items()
        for name, times in tools.items()
    )
    print(table(["Diffs", "Tool", "Wall ms", "CPU ms"], rows))
    few = results[FEW]["graft"]["wall_ms"]
    against_quilt = few / results[FEW]["quilt"]["wall_ms"]
    growth = results[MANY]["graft"]["wall_ms"] / few
    print(f"\n{FEW} diffs take {against_quilt:.2f} of quilt's time (target: under 1)")
    print(f"{MANY} take {growth:.1f} times as long as {FEW} (target: at most {MANY // FEW})")
    if options.json:
        options.json.write_text(json.dumps(results, indent=2) + "\n")
    return 0 if against_quilt < 1 and growth <= MANY / FEW else 1


if __name__ == "__main__":
    sys.exit(main())
