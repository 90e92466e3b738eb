"""`graft prove`: each change's proof must fail on stock vLLM and pass with the kit."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from vllm_graft.authoring.results import Result
from vllm_graft.authoring.runner import Runner
from vllm_graft.authoring.scratch import stock_copy
from vllm_graft.errors import Problem, UsageError
from vllm_graft.install import Install, apply, revert
from vllm_graft.install.operations import Warn
from vllm_graft.kit import Change, Kit

ACCEPTED = ("proven", "not run", "no proof")


@dataclass(frozen=True)
class Finding:
    """`verdict` is one of ACCEPTED, or `retire`, `invalid` or `failing`."""

    change: str
    proof: str | None
    verdict: str
    reason: str
    stock: Result | None
    patched: Result | None

    @property
    def unexcused(self) -> str:
        """Why a test of the proof did not run, unless it was for missing hardware."""
        return next((r.unexcused for r in (self.stock, self.patched) if r and r.unexcused), "")


def prove(
    install: Install,
    kit: Kit,
    names: Sequence[str],
    runner: Runner,
    warn: Warn,
    progress: Callable[[str], None],
) -> list[Finding]:
    """A finding for each proof of the changes named, or of all. The install is only read."""
    changes = _named(kit.changes_for(install.release), names, install.release)
    proofs = dict.fromkeys(proof for change in changes for proof in change.header.proofs)
    runnable = [proof for proof in proofs if (kit.root / proof.partition("::")[0]).exists()]
    stock: dict[str, Result] = {}
    patched: dict[str, Result] = {}
    if runnable:
        runner.require_pytest()
        with stock_copy(install, warn) as copy:
            # The kit goes first: only where a proof should pass does another's leftover show.
            apply(copy, kit, warn)
            progress("Running the proofs with the kit")
            patched = runner.run(copy.site, runnable, expected="passed")
            revert(copy, warn, force=True)
            progress("Running the proofs on stock vLLM")
            stock = runner.run(copy.site, runnable, expected="failed")
    findings = []
    for change in changes:
        for proof in change.header.proofs:
            results = stock.get(proof), patched.get(proof)
            findings.append(Finding(change.name, proof, *_judge(*results), *results))
        if not change.header.proofs:
            findings.append(Finding(change.name, None, "no proof", "", None, None))
    return findings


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


def _named(changes: Sequence[Change], names: Sequence[str], release: str) -> list[Change]:
    def answers_to(change: Change, name: str) -> bool:
        path = PurePosixPath(change.name)
        return name == path.stem or f"/{path}".endswith(f"/{PurePosixPath(name)}")

    for name in names:
        if not any(answers_to(change, name) for change in changes):
            message = f"the kit has no change named {name!r} for vLLM {release}"
            raise UsageError(Problem(message, "`graft status` lists its changes"))
    return [c for c in changes if not names or any(answers_to(c, name) for name in names)]
