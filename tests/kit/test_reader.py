"""Which changes a kit holds for a release, and in what order."""

import pytest

from tests.kit.builders import unified, write_files
from vllm_graft.errors import GraftError
from vllm_graft.kit import Header, default_kit, read_kit, shipped_kit
from vllm_graft.kit.header import diff_header, override_header
from vllm_graft.kit.lock import format_pins, parse_pins

DIFF = unified("vllm/x.py", "a\n", "b\n")
TWO_DIFFS = {"patches/a.patch": DIFF, "patches/b.patch": DIFF}
HASH = "ab" * 32


def names(root, release="1.0") -> list[str]:
    return [change.name for change in read_kit(root).changes_for(release)]


def test_overrides_come_first_and_shared_changes_before_a_releases(tmp_path):
    expected = [
        "vendor_overrides/vllm/a.py",
        "vendor_overrides/1.0/vllm/b.py",
        "patches/y.diff",
        "patches/z.patch",
        "patches/1.0/a.patch",
    ]
    others = ["vendor_overrides/vllm/b.py", "patches/2.0/a.patch"]
    assert names(write_files(tmp_path, dict.fromkeys(expected + others, ""))) == expected


def test_notes_and_litter_are_not_changes(tmp_path):
    litter = [
        "patches/README.md",
        "patches/a.patch~",
        "patches/.a.patch",
        "vendor_overrides/README",
    ]
    litter += ["vendor_overrides/vllm/__pycache__/a.pyc", "vendor_overrides/vllm/a.py.orig"]
    assert names(write_files(tmp_path, dict.fromkeys(litter, DIFF))) == []


@pytest.mark.parametrize(
    "stray", ["patches/fix.txt", "patches/v1.0/a.patch", "vendor_overrides/v1.0/vllm/a.py"]
)
def test_a_change_that_would_never_apply_is_refused(tmp_path, stray):
    with pytest.raises(GraftError, match=stray):
        read_kit(write_files(tmp_path, {stray: DIFF}))


def test_a_kit_with_release_folders_refuses_other_releases(tmp_path):
    write_files(tmp_path, {"patches/0.10.0/a.patch": DIFF, "vendor_overrides/0.9.0/vllm/a.py": ""})
    with pytest.raises(GraftError, match=r"is for vLLM 0\.9\.0, 0\.10\.0, not 1\.0"):
        names(tmp_path)


def test_a_header_narrows_a_shared_change(tmp_path):
    write_files(tmp_path, {"patches/a.patch": f"releases: 1.0, 1.1\n{DIFF}"})
    assert (names(tmp_path, "1.1"), names(tmp_path, "1.2")) == (["patches/a.patch"], [])


def test_a_header_that_contradicts_its_release_folder_is_refused(tmp_path):
    with pytest.raises(GraftError, match="would never apply"):
        read_kit(write_files(tmp_path, {"patches/1.1/a.patch": f"Releases: 1.0\n{DIFF}"}))


def test_an_unknown_kind_of_range_is_refused_rather_than_never_matched(tmp_path):
    with pytest.raises(GraftError, match=r"patches/a\.patch: the Releases field holds '~=1\.0'"):
        read_kit(write_files(tmp_path, {"patches/a.patch": f"Releases: ~=1.0\n{DIFF}"}))


def test_series_gives_the_order_however_it_was_saved(tmp_path):
    series = "\ufeff# order\r\nb.patch -p1\r\n\r\n  sub/c  # why\r\n./a.patch"
    write_files(tmp_path, TWO_DIFFS | {"patches/sub/c": DIFF, "patches/series": series})
    assert names(tmp_path) == ["patches/b.patch", "patches/sub/c", "patches/a.patch"]


@pytest.mark.parametrize(
    ("series", "cause"),
    [
        ("a.patch", "b.patch is in patches/ but is not listed"),
        ("a.patch\nb.patch\nc.patch", "line 3 lists c.patch, which is not in patches/"),
        ("a.patch\nb.patch\na.patch", "line 3 lists a.patch again"),
        ("a.patch -F3\nb.patch", "option -F3"),
    ],
)
def test_a_series_that_disagrees_with_its_folder_is_refused(tmp_path, series, cause):
    with pytest.raises(GraftError, match=cause):
        read_kit(write_files(tmp_path, TWO_DIFFS | {"patches/series": series}))


def test_a_diff_that_is_commented_out_of_the_series_is_disabled(tmp_path):
    write_files(tmp_path, TWO_DIFFS | {"patches/series": "a.patch\n# b.patch -p1  # too slow\n"})
    assert (names(tmp_path), read_kit(tmp_path).disabled) == (
        ["patches/a.patch"],
        ("patches/b.patch",),
    )


def test_the_current_folder_is_the_default_only_if_it_is_a_kit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert default_kit() == shipped_kit()
    (tmp_path / "patches").mkdir()
    assert default_kit() == tmp_path


def test_both_forms_of_change_have_the_same_fields():
    fields = "Description: Short\n Long: one\n .\n two\nKIND: Fix\nUpstream: none\nProof: t.py::t\n"
    expected = Header("Short\nLong: one\n\ntwo", "fix", "none", "t.py::t")
    module = "".join(f"# {line}\n" for line in fields.splitlines()) + "A = 1\n# Releases: 1.0\n"
    assert diff_header(f"{fields}\n{DIFF}".encode()) == expected
    assert override_header(module.encode()) == expected


@pytest.mark.parametrize(
    "fields",
    [
        "\ufeffRELEASES:1.0,1.1\r\nkind : FIX\r\n",
        "\n\n# A note\nKind: fix  # for now\n\nReleases: v1.0; 1.1+vendor  # not 1.2\n",
        "Releases: 1.0,\n# and since the refactor\n 1.1\nKind: fix\n",
        "# Kind: fix\n#\n#Releases: 1.0 1.1\n",
        "commit 1\n\n    Kind: fix\n    Releases: 1.0 1.1\n",
        "Releases: 1.0\nKind: fix\nreleases: 1.1\nKind: feature\n",
    ],
)
def test_fields_are_read_however_they_were_typed(fields):
    assert diff_header((fields + DIFF).encode()) == Header(kind="fix", releases=("1.0", "1.1"))


def test_a_repeated_proof_field_adds_to_the_first():
    fields = "Proof: t.py::a\n t.py::b\nKind: fix\nproof: t.py::c\n t.py::d\n"
    module = "".join(f"# {line}\n" for line in fields.splitlines())
    expected = ("t.py::a", "t.py::b", "t.py::c", "t.py::d")
    assert diff_header((fields + DIFF).encode()).proofs == expected
    assert override_header(module.encode()).proofs == expected


def test_a_mails_subject_is_its_description():
    assert diff_header(b"Subject: [PATCH 1/2] Fix a\n long thing\n\n").summary == "Fix a long thing"


def test_the_lock_reads_what_it_writes_and_what_editors_make_of_it():
    pins = {("0.10.0", "vllm/a b.py"): HASH, ("0.9.0", "vllm/c.py"): HASH}
    text = format_pins(pins).decode()
    assert text.index("0.9.0") < text.index("0.10.0")
    assert parse_pins(text.encode()) == pins
    assert parse_pins(text.replace("\n", " \r\n\r\n").encode("utf-16")) == pins
    retyped = text.replace(" sha256:", "\tSHA256: ").replace(HASH, f"{HASH.upper()}  # checked")
    assert parse_pins(f"\ufeff{retyped}".encode()) == pins


@pytest.mark.parametrize("line", ["<<<<<<< HEAD", f"1.0 vllm/a.py sha256:{'0' * 64}"])
def test_a_lock_with_a_bad_or_conflicting_line_is_refused(line):
    with pytest.raises(GraftError, match=r"graft\.lock: line 2"):
        parse_pins(f"1.0 vllm/a.py sha256:{HASH}\n{line}\n".encode())
