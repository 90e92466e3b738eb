"""Turns a worker's log of its start into figures."""

import fcntl
import json
from pathlib import Path
from typing import Any

from vllm_graft.caches.recipe import Recipe

VARIABLE = "GRAFT_START_EVENTS"

# Each ends as this method of the worker returns.
PHASES = {
    "init_device": "Imports, configuration and the device",
    "load_model": "Loading weights",
    "determine_available_memory": "Profiling memory",
    "compile_or_warm_up_model": "Warm-up and graph capture",
}
_WORK = {
    "triton_compile": "Triton compiles",
    "_build": "Triton's C launchers",
    "_bench": "Autotuning trials, with their compiles",
}


def read(log: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []


def phases(events: list[dict[str, Any]], began: float, answered: float | None) -> dict[str, float]:
    """The seconds of each phase that ended."""
    ends = {PHASES[event["event"]]: event["time"] for event in events if event["event"] in PHASES}
    if answered:
        ends["The HTTP server and the request"] = answered
    times = list(ends.values())
    return {
        name: end - start for name, start, end in zip(ends, [began, *times], times, strict=False)
    }


def work(events: list[dict[str, Any]], deep_gemm: Path) -> dict[str, list[float]]:
    """The seconds of each piece of compiling and tuning, by its kind."""
    found = {
        name: [event["seconds"] for event in events if event["event"] == kind]
        for kind, name in _WORK.items()
    }
    # DeepGEMM writes the source, runs nvcc, and marks the entry.
    found["DeepGEMM compiles"] = [
        mark.stat().st_mtime - mark.with_name("kernel.cu").stat().st_mtime
        for mark in deep_gemm.glob("cache/*/.committed")
    ]
    return found


def record(events: list[dict[str, Any]], recipe: Path) -> int:
    """Adds to the recipe the Triton kernels that the start asked for. Returns how many are new."""
    with recipe.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)  # Starts with other flags may be recording too.
        content = Recipe.read(recipe)
        added = sum(
            content.add(event["kernel"], event["parameters"], event["variant"])
            for event in events
            if event.get("variant")
        )
        content.write(recipe)
    return added


def unlisted(events: list[dict[str, Any]]) -> list[str]:
    """The Triton kernels that the start asked for, and that a recipe cannot describe."""
    return sorted({e["kernel"] for e in events if "kernel" in e and not e["variant"]})
