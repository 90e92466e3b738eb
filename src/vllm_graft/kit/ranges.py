"""The `Releases` field: exact releases and ranges, of which any one may hold."""

from __future__ import annotations

import operator
import re
from collections.abc import Iterable, Sequence

from vllm_graft.errors import GraftError, refusal
from vllm_graft.kit.releases import is_release, numbers_of, precedence, release_of

_TERM = re.compile(r"(>=|<=|>|<|)(.*)")
_COMPARISONS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_EXAMPLE = "`Releases: 0.22.1, >=0.35.0 <0.37`"


def parse_ranges(field: str) -> tuple[str, ...]:
    """Each alternative in its plain form: `0.22.1`, `>=0.35.0` or `>=0.35.0 <0.37`."""
    words = re.sub(r"([<>=])\s+", r"\1", re.sub("[,;]", " ", field)).lower().split()
    ranges: list[str] = []
    for term in map(_plain, words):
        last = ranges[-1] if ranges else ""
        lower, upper = sorted((last, term), reverse=True)
        if " " not in last and (lower[:1], upper[:1]) == (">", "<"):
            if _overlap(lower, upper):
                ranges[-1] = f"{lower} {upper}"
                continue
            if last == lower:
                raise _refused(f"the range `{lower} {upper}`, which no release is in")
        ranges.append(term)
    return tuple(ranges)


def covers(ranges: Iterable[str], release: str) -> bool:
    return any(all(_holds(term, release) for term in one.split()) for one in ranges)


def named_releases(ranges: Iterable[str]) -> set[str]:
    """The releases that the ranges both spell out and cover."""
    terms = (_split(term) for one in ranges for term in one.split())
    return {release for sign, release in terms if sign in ("", ">=", "<=")}


def widened(ranges: Iterable[str], release: str) -> str:
    """A field that covers `release` too. Sorted, two bounds that stood apart still do."""
    return ", ".join(sorted((*ranges, release), key=lambda one: precedence(one.lstrip("<>="))))


def narrowed(ranges: Sequence[str], release: str, users: Sequence[str]) -> str:
    """A field that covers `users`, and no longer `release`."""
    if len(ranges) == 1 and ranges[0].startswith(">"):
        capped = f"{ranges[0].split()[0]} <{release}"
        if all(covers([capped], user) for user in users):
            return capped
    return ", ".join(users)


def _plain(word: str) -> str:
    sign, release = _split(word.removeprefix("=="))
    release = re.sub(r"^(\d+\.\d+)\.[*x]$", r"\1", release_of(release.removeprefix("v")))
    if not is_release(release):
        raise _refused(f"{word!r}, which is not a release")
    return sign + release


def _split(term: str) -> tuple[str, str]:
    match = _TERM.fullmatch(term)
    assert match
    return match[1], match[2]


def _holds(term: str, release: str) -> bool:
    """Two numbers stand for a whole series. To a plain bound, a build is its release."""
    sign, bound = _split(term)
    is_plain = bound.replace(".", "").isdigit()
    if is_plain and bound.count(".") == 1:
        compare = _COMPARISONS.get(sign, operator.eq)
        return bool(compare(numbers_of(release)[:2], numbers_of(bound)[:2]))
    if not sign:
        return release == bound
    key = numbers_of if is_plain else precedence
    return bool(_COMPARISONS[sign](key(release), key(bound)))


def _overlap(lower: str, upper: str) -> bool:
    start, end = _split(lower)[1], _split(upper)[1]
    is_inside = covers([f"{lower} {upper}"], start) or covers([f"{lower} {upper}"], end)
    return is_inside or precedence(start) < precedence(end)


def _refused(what: str) -> GraftError:
    return refusal(
        f"the Releases field holds {what}",
        f"list releases or ranges, as in {_EXAMPLE}, then run `graft apply`",
    )
