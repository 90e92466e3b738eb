"""The `warm` command."""

from __future__ import annotations

import os
import re
import signal
import sys
import tempfile
from argparse import Namespace
from pathlib import Path

from vllm_graft.child import vllm_environment
from vllm_graft.cli.common import chosen_install, heading, summary
from vllm_graft.cli.output import BOLD, Output
from vllm_graft.errors import Problem, UsageError, refusal
from vllm_graft.runtime import caches
from vllm_graft.warm import harvest
from vllm_graft.warm.start import StartFailed, Vllm

_LOG_LINES = 15


def warm(args: Namespace, output: Output) -> int:
    install = chosen_install(args, output)
    if not (install.site / "vllm" / "_graft").is_dir():
        message = f"the vLLM in {install.site} holds no kit, so it would not use a cache"
        raise refusal(message, "run `graft apply` first")
    own_folder = caches.caches_folder(install.site)
    if own_folder is None:
        raise UsageError(Problem(f"{caches.VARIABLE} turns the caches off", "unset it"))
    folder = args.output or own_folder
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise refusal("it is not writable", "pass --output DIR", file=str(folder))
    heading(output, install, None)

    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with tempfile.TemporaryDirectory(prefix="graft-warm-") as scratch:
            made = _start(args, install.site, Path(scratch), output)
            cache = folder / _name(made)
            harvest.harvest(Path(scratch), cache)
            made.seal(cache)
    finally:
        signal.signal(signal.SIGTERM, previous)

    size = caches.size_of(cache)
    fields = {"cache": str(cache), "bytes": size, "gpu": str(made.gpu), "digest": made.kit}
    output.data(summary(install, None, ok=True) | fields | {"caches": str(own_folder)})
    output.line(f"Warmed {cache} for {made.gpu}: {size / 1e6:.0f} MB", BOLD)
    return 0


def _start(args: Namespace, site: Path, scratch: Path, output: Output) -> caches.Manifest:
    environment = vllm_environment(site if args.site else None) | harvest.variables(scratch)
    with (scratch / "log").open("a+", errors="replace") as log:
        python = args.python or sys.executable
        vllm = Vllm(python, environment, scratch, sys.stderr if args.verbose else log)
        try:
            made = vllm.identity()
            if made.gpu == caches.NO_DEVICE:
                hint = "run this where the model is served; give a container `--gpus all`"
                raise refusal("vLLM finds no GPU", hint)
            vllm.serve_once([args.model, *args.vllm_arguments], output.status)
        except StartFailed as error:
            if args.verbose:
                raise refusal(str(error), "see its output above") from None
            log.seek(0)
            text = log.read()
            with tempfile.NamedTemporaryFile("w", prefix="graft-warm-", delete=False) as kept:
                kept.write(text)
            message = "\n  ".join([str(error), *text.splitlines()[-_LOG_LINES:]])
            raise refusal(message, f"its whole log is {kept.name}") from None
    return made


def _name(made: caches.Manifest) -> str:
    """One for each kit and GPU, to which every model and set of flags adds."""
    gpu = re.sub(r"\W+", "-", made.gpu.name).lower()
    return f"warmed-{gpu}-{made.kit.rpartition(':')[2][:12]}"
