"""What the commands share: the kit and install that the options name, and how results open."""

from __future__ import annotations

import sys
from argparse import Namespace

from vllm_graft import install as engine
from vllm_graft.cli.output import DIM, Output
from vllm_graft.errors import Problem, UsageError
from vllm_graft.install.locate import rival_python
from vllm_graft.kit import Kit, default_kit, read_kit


def chosen_kit(args: Namespace) -> Kit:
    return read_kit((args.kit or default_kit()).resolve())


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


def heading(output: Output, install: engine.Install, kit: Kit | None) -> None:
    output.line(f"vLLM {install.version} in {install.site}", DIM)
    if kit:
        output.line(f"Kit in {kit.root}", DIM)


def summary(install: engine.Install, kit: Kit | None, *, ok: bool) -> dict[str, object]:
    fields = {"site": str(install.site), "version": install.version, "release": install.release}
    return {"ok": ok, **fields, **({"kit": str(kit.root)} if kit else {})}


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" + "s" * (number != 1)
