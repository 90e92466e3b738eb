"""One change for several releases: ranges, displaced diffs, and releases without a folder."""

import pytest

from tests.kit.builders import unified, write_files
from vllm_graft.errors import GraftError
from vllm_graft.kit import read_kit
from vllm_graft.kit.lock import format_pins, parse_pins, read_fitted
from vllm_graft.kit.ranges import covers, parse_ranges

DIFF = unified("vllm/x.py", "a\n", "b\n")
RELEASES = ["0.10.1.1", "0.22.1", "0.35.0", "0.36.0rc1.dev3", "0.36.0", "0.36.0.post1", "0.36.1"]


def names(root, release):
    return [change.name.removeprefix("patches/") for change in read_kit(root).changes_for(release)]


@pytest.mark.parametrize(
    ("field", "expected"),
    [
        ("0.22.1, v0.36.0", ".x..x.."),
        (">=0.35.0", "..xxxxx"),
        (">= 0.22.1, < 0.36", ".xx...."),
        ("<0.36, >=0.22.1", ".xx...."),
        ("0.10.1.1, >0.35.0 <=0.36.0", "x..xxx."),
        ("<0.22, >=0.36.1", "x.....x"),
        ("<0.22, >=0.35.0 <0.36", "x.x...."),
        ("0.36", "...xxxx"),
        ("==0.36.*", "...xxxx"),
        ("<=0.36", "xxxxxxx"),
        (">0.10.1 <0.22.1", "x......"),
        (">0.36.0rc1.dev3", "....xxx"),
    ],
)
def test_a_field_covers_its_releases(field, expected):
    ranges = parse_ranges(field)
    assert "".join("x" if covers(ranges, release) else "." for release in RELEASES) == expected


@pytest.mark.parametrize("field", [">=0.36 <0.22", ">0.36.0 <0.36.0", "~=0.36", ">=", "0.35 on"])
def test_a_field_that_can_never_hold_is_refused(field):
    with pytest.raises(GraftError, match="the Releases field holds"):
        parse_ranges(field)


def test_a_releases_diff_takes_the_place_of_the_shared_one_that_it_displaces(tmp_path):
    files = dict.fromkeys(["patches/a.patch", "patches/c.patch", "patches/2.0/a.patch"], DIFF)
    files["patches/b.patch"] = f"Releases: >=2.0\n{DIFF}"
    files["patches/1.0/b.patch"] = files["patches/2.0/b.patch"] = f"Displaces: b.patch\n{DIFF}"
    write_files(tmp_path, files | {"graft.lock": "3.0 fitted\n"})
    assert names(tmp_path, "1.0") == ["a.patch", "1.0/b.patch", "c.patch"]
    assert names(tmp_path, "2.0") == ["a.patch", "2.0/b.patch", "c.patch", "2.0/a.patch"]
    assert names(tmp_path, "3.0") == ["a.patch", "b.patch", "c.patch"]
    with pytest.raises(GraftError, match=r"is for vLLM 1\.0, 2\.0, 3\.0, not 4\.0"):
        names(tmp_path, "4.0")


@pytest.mark.parametrize(
    ("displaced", "fault"), [("gone.patch", "not a shared diff"), ("a.patch", "both it and")]
)
def test_an_unclear_displacement_is_refused(tmp_path, displaced, fault):
    own = dict.fromkeys(["patches/1.0/a.patch", "patches/1.0/b.patch"], f"Displaces: {displaced}\n")
    write_files(tmp_path, {"patches/a.patch": DIFF} | {n: text + DIFF for n, text in own.items()})
    with pytest.raises(GraftError, match=fault):
        names(tmp_path, "1.0")


def test_a_kit_without_release_folders_accepts_every_release(tmp_path):
    pins = {("1.0", "vllm/x.py"): "ab" * 32}
    lock = format_pins(pins, ["1.0"])
    write_files(tmp_path, {"patches/a.patch": DIFF, "graft.lock": lock.decode()})
    assert (parse_pins(lock), read_fitted(tmp_path)) == (pins, {"1.0"})
    assert names(tmp_path, "2.0") == ["a.patch"]
