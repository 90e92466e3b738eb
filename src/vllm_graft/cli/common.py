"""What the commands share: the kit and install that the options name, and how results open."""

from __future__ import annotations

import sys
from argparse import Namespace
from pathlib import Path

from vllm_graft import install as engine
from vllm_graft.cli.output import DIM, Output
from vllm_graft.errors import Problem, UsageError
from vllm_graft.install.locate import rival_python
from vllm_graft.kit import Kit, default_kit, read_kit
from vllm_graft.kit.finding import enclosing_kit, require_whole_kit
from vllm_graft.kit.stack import SHIPPED, Stack, as_stack, read_stack


def chosen_stack(args: Namespace) -> Stack:
    return read_stack(args.kits or [default_kit()])


def chosen_kit(args: Namespace) -> Kit:
    """The last kit of the stack."""
    return read_kit((args.kit or default_kit()).resolve())


def kits_below(args: Namespace) -> Stack:
    return read_stack(args.kits[:-1])


def folder_to_write(args: Namespace) -> Path:
    """The last kit's folder, for a command that writes to it: never a fallback to ours."""
    if args.kits[-1:] == [SHIPPED]:
        fault = f"`graft {args.command}` writes to the last kit, and {SHIPPED} is graft's own"
        raise UsageError(Problem(fault, "pass --kit DIR after it, with a kit of yours"))
    root: Path = args.kit or enclosing_kit(Path.cwd()) or Path.cwd()
    require_whole_kit(root.resolve())
    return root.resolve()


def chosen_install(args: Namespace, output: Output) -> engine.Install:
    if args.site and args.python:
        raise UsageError(Problem("--python and --site both name the install", "pass one of them"))
    if args.site:
        return engine.install_at(args.site)
    install = engine.find_install(args.python or sys.executable)
    for folder in install.other_copies:
        output.warn(f"{folder} holds another vllm package, which graft leaves alone")
    if not args.python and (rival := rival_python(install)):
        output.warn(
            f"the vllm command on PATH serves another install: pass --python {rival} for it"
        )
    return install


def heading(output: Output, install: engine.Install, kit: Kit | Stack | None) -> None:
    output.line(f"vLLM {install.version} in {install.site}", DIM)
    layers = as_stack(kit).layers if kit else ()
    for layer in layers:
        output.line(f"Kit {f'{layer.name} ' if layers[1:] else ''}in {layer.kit.root}", DIM)


def summary(install: engine.Install, kit: Kit | Stack | None, *, ok: bool) -> dict[str, object]:
    """`kit` is the last kit's folder, and `kits` has them all."""
    fields = {"site": str(install.site), "version": install.version, "release": install.release}
    if kit is None:
        return {"ok": ok, **fields}
    kits = [{"name": layer.name, "path": str(layer.kit.root)} for layer in as_stack(kit).layers]
    return {"ok": ok, **fields, "kit": kits[-1]["path"], "kits": kits}


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" + "s" * (number != 1)
