"""`graft status --url`: what each process of a running server has."""

from __future__ import annotations

from argparse import Namespace
from typing import Any

from vllm_graft.cli.common import chosen_stack, count
from vllm_graft.cli.output import BOLD, DIM, GREEN, RED, Output
from vllm_graft.errors import Problem, UsageError
from vllm_graft.kit import digest_of

_SHORT_DIGEST = len("sha256:") + 12


def server_status(args: Namespace, output: Output) -> int:
    # Imported here because urllib takes longer to load than a local `graft status` to run.
    from vllm_graft.cli.server_client import ask_server

    if args.site or args.python:
        message = "--url names a server, and --python and --site an install"
        raise UsageError(Problem(message, "pass one of them"))
    kit = chosen_stack(args) if args.kit else None
    found = ask_server(args.url)
    wanted = digest_of(kit, found["release"]) if kit else None

    output.line(f"vLLM {found['release']} at {args.url}", DIM)
    for neighbour in found.get("neighbours", ()):
        output.line(f"{neighbour['name']} {neighbour['version']} is patched too", DIM)
    kits = found.get("kits", ())
    for layer in kits:
        for change in layer["changes"]:
            output.row("change", DIM, f"{layer['name']}: {change}" if kits[1:] else change)
    expected, processes = wanted or found["digest"], found["processes"]
    for process in processes:
        style = GREEN if process["digest"] == expected else RED
        output.row(process["role"], style, _columns(process), _kernel_notes(process))
    ok = all(process["digest"] == expected for process in processes)
    if ok:
        workers = count(sum(process["role"] == "worker" for process in processes), "worker")
        output.line(f"Every process runs kit {expected} ({workers})", BOLD)
    else:
        output.line(f"The server does not run kit {expected}", BOLD)
    output.data({"ok": ok, "url": args.url, **found, "kit_digest": wanted})
    if not ok and not args.json:
        output.hint("run `graft apply` where the server is installed, and start it again")
    return 0 if ok else 1


def _columns(process: dict[str, Any]) -> str:
    engine = "" if process["engine"] is None else f"dp {process['engine']}"
    rank = "" if process["rank"] is None else f"rank {process['rank']}"
    digest = process["digest"][:_SHORT_DIGEST]
    return f"{engine:<6}{rank:<9}{digest}  {process['host']}, pid {process['pid']}"


def _kernel_notes(process: dict[str, Any]) -> list[str]:
    return list(map(describe_outcome, process["kernels"]))


def describe_outcome(outcome: dict[str, Any]) -> str:
    kernel, detail = outcome["kernel"], outcome["detail"]
    if outcome["in_use"]:
        return f"{kernel} runs {detail}"
    if outcome.get("ready"):
        return f"{kernel} has not been launched yet; it is ready {detail}"
    return f"stock code runs for {kernel}: {detail}"
