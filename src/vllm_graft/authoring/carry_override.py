"""Carries one override to another release."""

from __future__ import annotations

from vllm_graft.authoring import upstream
from vllm_graft.authoring.crossing import Crossing, unsettle
from vllm_graft.authoring.headers import without_comment_field
from vllm_graft.authoring.render import file_diff
from vllm_graft.authoring.verdicts import Carried, Verdict
from vllm_graft.install.overrides import extends_stock
from vllm_graft.install.tree import File, Tree
from vllm_graft.kit import Override


def carry_override(crossing: Crossing, override: Override, pin: str | None) -> Carried:
    """`pin` is the hash of the stock file that the override was written to replace."""
    path = override.target
    now = _stock_file(crossing.new.tree, crossing.tree, path)
    if now and now.data == override.content:
        return Carried(override, Verdict.UPSTREAM, fits=True)
    step = None if now and now.sha256 == pin else crossing.step(override)
    was = (
        _stock_file(crossing.history.stock, step.base, path) if step and crossing.history else None
    )
    replaces = bool(pin or was or extends_stock(override))
    ours = File(override.content, (was or now or File(b"")).mode)

    carried = Carried(override, Verdict.APPLIES)
    if (now.sha256 == (pin or (was and was.sha256))) if now else not replaces:
        carried.fits, carried.files = True, {path: ours}
    elif step or now is None:
        _merge(crossing, carried, override, was, ours)
    elif pin:
        carried.verdict = Verdict.BASE_CHANGED
        carried.notes.append("pass --from with the pinned wheel to see what upstream changed")
    else:
        carried.verdict = Verdict.CONFLICTS
        carried.notes.append("it has no pin, so pass --from with the release that it was made for")
    crossing.check_results(carried)
    if carried.unsettled and carried.verdict is Verdict.APPLIES:
        carried.verdict = Verdict.CONFLICTS
    return carried


def _stock_file(stock: Tree, beneath: Tree, path: str) -> File | None:
    """A pin is of the stock file, whatever other kits do to it, unless one of them adds it."""
    return stock.read(path) or beneath.read(path)


def _merge(
    crossing: Crossing, carried: Carried, override: Override, was: File | None, ours: File
) -> None:
    path = override.target
    if was:
        crossing.follow(carried, path, was, frozenset())
    landing = carried.renames.get(path, path)
    now = _stock_file(crossing.new.tree, crossing.tree, landing)
    if now is None:
        carried.verdict, carried.files = Verdict.CONFLICTS, {path: ours}
        unsettle(carried, path, "this release has no such file, so move the override or drop it")
        return

    has_changed = was is not None and was.data != now.data
    carried.verdict = (
        Verdict.RENAMED if carried.renames else Verdict.BASE_CHANGED if was else Verdict.CONFLICTS
    )
    if was and has_changed:
        carried.upstream_diff = file_diff(landing, File(was.data), File(now.data))
        carried.notes += upstream.describe(carried.upstream_diff, was, now)
    if not extends_stock(override):
        crossing.merge_file(carried, path, was, ours)
        merged = carried.files.get(landing)
        # A rebase gave it that field, which no release will ever have.
        if merged and without_comment_field(merged.data, "Releases") == now.data:
            carried.files = {}
        if not (carried.files or carried.unsettled):
            carried.verdict = Verdict.UPSTREAM
    else:
        carried.files = {landing: ours}
        if has_changed:
            # It holds none of the stock file's lines, so no merge can tell whether it still suits.
            carried.unsettled.append(landing)
