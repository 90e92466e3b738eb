"""Works out between which releases `check`, `rebase` and `add` carry changes."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

from vllm_graft.authoring.index import is_cached, is_nightly, wheel_of
from vllm_graft.authoring.stock import Release, installed_release, open_release
from vllm_graft.cli.common import chosen_install
from vllm_graft.cli.output import Output
from vllm_graft.errors import GraftError, Problem, UsageError
from vllm_graft.install import Install, find_install, install_at
from vllm_graft.install.tree import Tree
from vllm_graft.kit import Kit
from vllm_graft.kit.lock import read_pins
from vllm_graft.kit.ranges import named_releases
from vllm_graft.kit.releases import precedence

INSTALLED = "installed"


def named_release(
    args: Namespace, output: Output, source: str, *, is_lazy: bool = False
) -> Release:
    """As `open_release`, or `installed`. The install stands in for a build that no index has.

    With `is_lazy`, nothing is downloaded until its files are read.
    """
    if source == INSTALLED:
        return installed_release(chosen_install(args, output), output.status, output.warn)
    release = with_installed_neighbours(
        args, output, open_release(source, output.status, output.warn)
    )
    if release.opened or is_cached(release.name):
        return release
    install = _install(args, output)
    if not install or install.release != release.name:
        return release
    if not is_nightly(release.name):
        if is_lazy:
            return release
        with suppress(GraftError):
            wheel_of(release.name, output.status)
            return release
        output.warn(f"pip could not download vLLM {release.name}, so the install is read")
    return installed_release(install, output.status, output.warn)


def with_installed_neighbours(args: Namespace, output: Output, release: Release) -> Release:
    """A package that the release's wheel does not require is taken as it is installed."""

    def elsewhere(package: str) -> Tree | None:
        # Names in diffs are tried as packages too, and finding an install takes time.
        if package in ("a", "b") or not package.isidentifier():
            return None
        install = None
        with suppress(GraftError):
            install = (
                install_at(args.site) if args.site else find_install(args.python or sys.executable)
            )
        if install is None or not (install.site / package).is_dir():
            return None
        output.warn(f"vLLM {release.name} pins no {package}, so that in {install.site} is read")
        return installed_release(install, output.status, output.warn).tree

    return replace(release, elsewhere=elsewhere)


def old_release(
    args: Namespace, output: Output, kit: Kit, new: str, *, may_be_new: bool
) -> Release | None:
    """None if nothing says, or if `may_be_new` and the kit is already written for `new`."""
    if args.old:
        old = named_release(args, output, args.old, is_lazy=True)
        if kit.releases and old.name not in kit.releases:
            listed = ", ".join(sorted(kit.releases, key=precedence))
            raise UsageError(
                Problem(
                    f"this kit has nothing for vLLM {old.name}", f"pass --from with one of {listed}"
                )
            )
        return old
    known = kit.releases or {*kit.fitted, *(release for release, _ in read_pins(kit.root))}
    if may_be_new and new in known:
        return None
    install = _install(args, output)
    name = _nearest(known - {new}, new)
    if install and install.release != new:
        is_named = bool(args.site or args.python) and install.release in known
        if is_named or name in (None, install.release):
            return installed_release(install, output.status, output.warn)
    listed_in_headers = {
        r for c in (*kit.overrides, *kit.diffs) for r in named_releases(c.header.releases)
    }
    if name is None and not (may_be_new and new in listed_in_headers):
        name = _nearest(listed_in_headers - {new}, new)
    return (
        with_installed_neighbours(args, output, Release(name, name, output.status))
        if name
        else None
    )


def _install(args: Namespace, output: Output) -> Install | None:
    try:
        return chosen_install(args, output)
    except GraftError:
        if args.site or args.python:
            raise
        return None


def _nearest(releases: Collection[str], new: str) -> str | None:
    """The newest release before `new`, or else the oldest after it."""
    earlier = [release for release in releases if precedence(release) < precedence(new)]
    if earlier:
        return max(earlier, key=precedence)
    return min(releases, key=precedence, default=None)
