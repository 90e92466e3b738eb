"""Where a hunk goes, and when that would be a guess."""

import random

import pytest

from tests.kit.builders import unified
from vllm_graft.errors import GraftError
from vllm_graft.install.hunks import apply_hunks
from vllm_graft.kit.diff import parse_diff

BLOCK = "a\nb\nc\nold\nd\ne\nf\n"
FIXED_BLOCK = BLOCK.replace("old", "new")
PADDING = "".join(f"padding {n}\n" for n in range(8))


def patched(target: str, old: str, new: str) -> str:
    (edit,) = parse_diff(unified("vllm/x", old, new).encode())
    return apply_hunks(target.encode(), edit.hunks)[0].decode()


def test_the_stated_line_chooses_between_equal_blocks():
    assert patched(BLOCK * 2, BLOCK * 2, BLOCK + FIXED_BLOCK) == BLOCK + FIXED_BLOCK


def test_a_moved_hunk_that_fits_twice_is_refused():
    with pytest.raises(GraftError, match=r"hunk 1: it fits 2 places \(lines 2, 9\)"):
        patched("moved\n" + BLOCK * 2, BLOCK * 2, BLOCK + FIXED_BLOCK)


def test_a_neighbour_settles_a_moved_hunk_even_against_its_stated_line():
    old = PADDING + BLOCK * 3
    new = PADDING.replace("padding 4", "changed") + BLOCK + FIXED_BLOCK + BLOCK
    shift = "moved\n" * 7
    assert patched(shift + old, old, new) == shift + new


def test_a_hunk_that_is_already_there_does_not_go_to_a_similar_block():
    assert patched(FIXED_BLOCK + BLOCK, BLOCK * 2, FIXED_BLOCK + BLOCK) == FIXED_BLOCK + BLOCK


@pytest.mark.parametrize("new", [PADDING + "added\n", "added\n" + PADDING])
def test_an_addition_at_either_end_is_not_made_twice(new):
    assert patched(new, PADDING, new) == new


@pytest.mark.parametrize("shift", ["", "moved\n"])
def test_an_addition_that_ends_like_its_context_is_not_made_twice(shift):
    old = f"{PADDING}def first():\n    return x\n\n\nLAST = 1\n\n\n{PADDING}"
    added = "+def second():\n+    x = 2\n+    return x\n+\n+\n"
    hunk = f"@@ -10,6 +10,11 @@\n     return x\n \n \n{added} LAST = 1\n \n \n"
    (edit,) = parse_diff(f"--- a/x\n+++ b/x\n{hunk}".encode())
    once, _ = apply_hunks((shift + old).encode(), edit.hunks)
    twice, (place,) = apply_hunks(once, edit.hunks)
    assert once.count(b"second") == 1
    assert (twice, place.present) == (once, True)


def test_a_block_is_added_again_if_the_hunk_below_shows_that_this_is_meant():
    added = "".join(f"+{line}\n" for line in "abcde")
    diff = f"--- a/x\n+++ b/x\n@@ -1,2 +1,7 @@\n top\n{added} a\n@@ -8,2 +13,2 @@\n y\n-z\n+Z\n"
    (edit,) = parse_diff(diff.encode())
    old, new = ("\n".join(["top", *letters, ""]) for letters in ("abcdeayz", "abcdeabcdeayZ"))
    assert apply_hunks(old.encode(), edit.hunks)[0].decode() == new


def test_hunks_that_each_fit_twice_are_settled_by_their_distance():
    other = BLOCK.upper()
    old = BLOCK + PADDING + other + other + BLOCK
    new = FIXED_BLOCK + PADDING + other.replace("OLD", "NEW") + other + BLOCK
    assert patched("moved\n" + old, old, new) == "moved\n" + new


def test_a_neighbour_that_is_already_there_settles_a_hunk_by_its_new_length():
    old = PADDING + BLOCK * 3
    partly = PADDING.replace("padding 4\n", "longer\n" * 8) + BLOCK * 3
    new = partly.replace(BLOCK * 3, BLOCK + FIXED_BLOCK + BLOCK)
    assert patched(partly, old, new) == new


@pytest.mark.parametrize("line", ["padding 0", "padding 7"])
def test_a_changed_first_or_last_line_is_found_after_the_file_has_grown(line):
    new = PADDING.replace(line, "changed")
    assert patched(f"above\n{PADDING}below\n", PADDING, new) == f"above\n{new}below\n"
    assert patched(f"above\n{new}below\n", PADDING, new) == f"above\n{new}below\n"


def test_an_addition_for_the_end_does_not_land_in_the_middle():
    with pytest.raises(GraftError, match="made for the end of the file"):
        patched(PADDING + "upstream\n", PADDING, PADDING + "added\n")


@pytest.mark.parametrize("diff_end", ["\n", "\r\n"])
@pytest.mark.parametrize("file_end", ["\n", "\r\n"])
def test_the_file_keeps_its_line_ends(diff_end, file_end):
    old, new = (text.replace("\n", diff_end) for text in (BLOCK, FIXED_BLOCK))
    result = patched(BLOCK.replace("\n", file_end), old, new)
    assert result == FIXED_BLOCK.replace("\n", file_end)


@pytest.mark.parametrize("vocabulary", [3, 10, 1000])
def test_random_edits_give_the_edited_file(vocabulary):
    rng = random.Random(vocabulary)
    words = ["", "-- ", "++ x", "@@", "\\", *map(str, range(vocabulary))][-vocabulary - 3 :]

    def lines(count: int) -> list[str]:
        return [rng.choice(words) + "\n" for _ in range(count)]

    for _ in range(1500):
        before = lines(rng.randrange(40))
        after = list(before)
        for _ in range(rng.randint(1, 4)):
            at = rng.randint(0, len(after))
            after[at : at + rng.randrange(3)] = lines(rng.randrange(3))
        old, new = ("".join(text).removesuffix(rng.choice("\n.")) for text in (before, after))
        if old != new:
            assert patched(old, old, new) == new
