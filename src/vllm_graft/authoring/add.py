"""`graft add`: stores a diff in a kit, if `apply` would take the kit with it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from vllm_graft.authoring import kit_files
from vllm_graft.authoring.check import ALONE
from vllm_graft.authoring.drafts import new_diff, remembering, with_diff
from vllm_graft.authoring.headers import has_field, with_fields
from vllm_graft.authoring.origins import Incoming
from vllm_graft.errors import GraftError, Problem, UsageError, refusal
from vllm_graft.install.plan import Plan, plan_kit
from vllm_graft.install.state import AppliedChange
from vllm_graft.install.tree import Tree
from vllm_graft.kit import Diff, Kit
from vllm_graft.kit.diff import parse_diff
from vllm_graft.kit.lock import read_pins
from vllm_graft.kit.stack import Stack
from vllm_graft.kit.text import decode, encode
from vllm_graft.symbols import seam

# One file's part of a git diff. It ends at the next file, or at a mail's signature or successor.
_GIT_SECTION = re.compile(
    r"^diff --git .* \"?b/(?P<path>.*?)\"?\r?\n"
    r"((?!diff --git |From [0-9a-f]{40} |-- \r?\n\d).*(\n|\Z))*",
    re.MULTILINE,
)


@dataclass(frozen=True)
class Added:
    """`state` is `added`, `replaced` or `unchanged`."""

    change: AppliedChange
    state: str
    excluded: list[str]
    warnings: list[str]


def add(
    kit: Kit,
    incoming: Incoming,
    stock: Tree,
    release: str,
    *,
    shared: bool = False,
    replace: bool = False,
    exclude: Sequence[str] = (),
    dry_run: bool = False,
    below: Stack = ALONE,
) -> Added:
    """The caller is `editing` the kit."""
    folder = release if release in kit.releases and not shared else None
    try:
        diff, excluded = stored(kit, incoming, folder, exclude)
    except GraftError as error:
        raise error.within(change=incoming.file_name) from None
    if not diff.applies_to(release):
        hint = f"add {release} to that field, or pass --release with one that it lists"
        raise refusal(f"its Releases field leaves out {release}", hint, change=incoming.file_name)

    path = kit.root / diff.name
    state = "unchanged" if any(other.name == diff.name for other in kit.diffs) else "added"
    if path.exists() and path.read_bytes() != diff.content:
        state = "replaced"
    if state == "replaced" and not replace:
        hint = "pass --replace to update it, or --name to keep both"
        raise refusal("the kit has another diff of this name", hint, change=diff.name)

    draft, writes = with_diff(kit, diff)
    plan = plan_kit(draft, read_pins(kit.root), stock, release, below)
    if state != "unchanged" and not dry_run:
        kit_files.commit_draft(draft, writes | remembering(kit, release))
    return outcome(draft, diff, plan, stock, below, state, excluded)


def outcome(
    kit: Kit, diff: Diff, plan: Plan, stock: Tree, below: Stack, state: str, excluded: list[str]
) -> Added:
    """`plan` is that of `kit`, which has the diff."""
    stack = below.plus(kit)
    effects = list(seam.effects_of(stack, stock, plan.release))
    index = seam.index_of(stock, effects)
    own = next(effect for effect in reversed(effects) if effect.change.name == diff.name)
    warnings = [f"{diff.name}: {gap}" for gap in own.gaps(index, plan.release)]
    if stack.label(stack.names[-1], diff.name) in plan.redundant:
        warnings.append(f"{diff.name} changes nothing: the release or the kit has all of it")
    if diff.name in kit.disabled:
        warnings.append(f"{diff.name} was commented out of its series, and is now listed last")
    change = next(change for change in reversed(plan.changes) if change.name == diff.name)
    return Added(change, state, excluded, warnings)


def stored(
    kit: Kit, incoming: Incoming, folder: str | None, exclude: Sequence[str]
) -> tuple[Diff, list[str]]:
    """The diff as the kit would hold it, and the files left out of it."""
    content, excluded = _without(incoming.content, exclude)
    # Before the header is added, so that an error's line numbers are those of the user's file.
    parse_diff(content)
    fields = {"Description": incoming.title, "Origin": incoming.origin}
    fields["Excluded"] = ", ".join(excluded)
    missing = {name: v for name, v in fields.items() if v and not has_field(content, name)}
    return new_diff(kit, incoming.file_name, folder, with_fields(content, missing)), excluded


def _without(content: bytes, patterns: Sequence[str]) -> tuple[bytes, list[str]]:
    """A git diff less the files that match a pattern or lie in a folder that does."""
    if not patterns:
        return content, []
    text = decode(content)
    paths = [section["path"] for section in _GIT_SECTION.finditer(text)]
    excluded: dict[str, None] = {}
    for pattern in patterns:
        forms = (pattern, f"{pattern.rstrip('/')}/*")
        matches = [path for path in paths if any(fnmatchcase(path, form) for form in forms)]
        if not matches:
            hint = "give a path as it follows b/ on a `diff --git` line"
            raise UsageError(Problem(f"--exclude {pattern} matches no file of a git diff", hint))
        excluded |= dict.fromkeys(matches)
    kept = _GIT_SECTION.sub(lambda section: "" if section["path"] in excluded else section[0], text)
    return encode(kept), list(excluded)
