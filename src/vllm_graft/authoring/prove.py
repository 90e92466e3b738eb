"""`graft prove`: each change's proof must fail on stock vLLM and pass with the kit."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from vllm_graft.authoring.results import Result
from vllm_graft.authoring.runner import Runner
from vllm_graft.authoring.scratch import stock_copy
from vllm_graft.errors import Problem, UsageError
from vllm_graft.install import Install, apply, revert
from vllm_graft.install.operations import Warn
from vllm_graft.kit import Change, Kit
from vllm_graft.kit.stack import SHIPPED, Layer, Stack, as_stack

ACCEPTED = ("proven", "not run", "no proof")

_Results = dict[str, dict[str, Result]]
"""By kit and proof."""


@dataclass(frozen=True)
class Finding:
    """`verdict` is one of ACCEPTED, or `retire`, `invalid` or `failing`."""

    change: str
    proof: str | None
    verdict: str
    reason: str
    stock: Result | None
    patched: Result | None
    kit: str = ""

    @property
    def unexcused(self) -> str:
        """Why a test of the proof did not run, unless it was for missing hardware."""
        return next((r.unexcused for r in (self.stock, self.patched) if r and r.unexcused), "")


def prove(
    install: Install,
    kit: Kit | Stack,
    names: Sequence[str],
    runner: Runner,
    warn: Warn,
    progress: Callable[[str], None],
) -> list[Finding]:
    """A finding for each proof of the changes named, or of all. The install is only read.

    In a stack, a proof must pass with every kit, and "stock" is vLLM with the kits below its own.
    """
    stack = as_stack(kit)
    changes = _named(stack.changes_for(install.release), names, install.release)
    runnable: dict[str, dict[str, None]] = {}
    for layer, change in changes:
        for proof in change.header.proofs:
            if (layer.kit.root / proof.partition("::")[0]).exists():
                runnable.setdefault(layer.name, {})[proof] = None
    stock: _Results = {}
    patched: _Results = {}
    if runnable:
        runner.require_pytest()
        runners = {layer.name: replace(runner, kit=layer.kit.root) for layer in stack.layers}
        with stock_copy(install, warn, stack) as copy:
            # The kit goes first: only where a proof should pass does another's leftover show.
            apply(copy, stack, warn)
            progress("Running the proofs with the kit")
            for name, proofs in runnable.items():
                patched[name] = runners[name].run(copy.site, list(proofs), expected="passed")
            for name, proofs in runnable.items():
                below = Stack(stack.layers[: stack.names.index(name)])
                revert(copy, warn, force=True)
                if below.layers:
                    apply(copy, below, warn)
                progress(f"Running the proofs on {' + '.join(['stock vLLM', *below.names])}")
                stock[name] = runners[name].run(copy.site, list(proofs), expected="failed")
    return [
        found for layer, change in changes for found in _findings(layer, change, stock, patched)
    ]


def _findings(layer: Layer, change: Change, stock: _Results, patched: _Results) -> list[Finding]:
    findings = []
    for proof in change.header.proofs:
        results = stock.get(layer.name, {}).get(proof), patched.get(layer.name, {}).get(proof)
        verdict = _judge(*results)
        if layer.name == SHIPPED and not (layer.kit.root / "tests").is_dir():
            verdict = "not run", "graft's own proofs are in its repository, not in its package"
        findings.append(Finding(change.name, proof, *verdict, *results, layer.name))
    return findings or [Finding(change.name, None, "no proof", "", None, None, layer.name)]


def _judge(stock: Result | None, patched: Result | None) -> tuple[str, str]:
    if stock is None or patched is None:
        return "invalid", "the kit has no such file"
    if stock.outcome == "error":
        return "invalid", f"proves nothing, as it breaks on stock: {stock.reason}"
    if patched.outcome in ("failed", "error"):
        return "failing", f"does not pass with the kit: {patched.reason}"
    if stock.outcome == patched.outcome == "skipped":
        return "not run", stock.reason
    if stock.outcome == "skipped":
        return "invalid", f"proves nothing, as it skips on stock alone: {stock.reason}"
    if patched.outcome == "skipped" or (patched.skipped and not stock.skipped):
        return "invalid", f"skips with the kit alone: {patched.skipped or patched.reason}"
    if stock.outcome == "failed":
        return "proven", stock.skipped and f"some of its tests did not run: {stock.skipped}"
    if stock.skipped:
        return "not run", f"passes on stock, but some of its tests did not run: {stock.skipped}"
    return "retire", "passes on stock, so the change is ready to retire"


def _named(
    changes: Sequence[tuple[Layer, Change]], names: Sequence[str], release: str
) -> list[tuple[Layer, Change]]:
    """A kit's name stands for all its changes."""

    def answers_to(layer: Layer, change: Change, name: str) -> bool:
        path = PurePosixPath(layer.name, change.name)
        return name in (layer.name, path.stem) or f"/{path}".endswith(f"/{PurePosixPath(name)}")

    for name in names:
        if not any(answers_to(*change, name) for change in changes):
            message = f"the kit has no change named {name!r} for vLLM {release}"
            raise UsageError(Problem(message, "`graft status` lists its changes"))
    return [c for c in changes if not names or any(answers_to(*c, name) for name in names)]
