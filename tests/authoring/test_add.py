"""`graft add` with a file."""

import base64
import hashlib
import io
import shlex
import sys

import pytest

from tests.install.sites import CORE, FIX, FIXED_CORE, RELEASE, fingerprint
from tests.kit.builders import unified, write_files
from vllm_graft.cli import main
from vllm_graft.kit import read_kit

SECOND = unified("vllm/core.py", FIXED_CORE, FIXED_CORE.replace("return 50", "return 500"))
MAIL = (
    f"From {'a' * 40} Mon Sep 17 00:00:00 2001\nSubject: [PATCH] Fix step five\n\n---\n"
    f"diff --git a/vllm/core.py b/vllm/core.py\n{FIX}-- \n2.43.0\n"
)
ENCODED = b"Content-Transfer-Encoding: base64\n\n" + base64.encodebytes(FIX.encode())


def in_git_form(path, old, new):
    return f"diff --git a/{path} b/{path}\n{unified(path, old, new)}"


@pytest.fixture
def saved(tmp_path):
    return lambda content, name="fix.patch": write_files(tmp_path / "in", {name: content}) / name


def test_the_diff_is_stored_with_its_origin_and_the_install_is_left_alone(bench, graft, saved):
    before = fingerprint(bench.site)
    run = graft("add", saved(FIX))
    assert run.out.splitlines()[1:] == ["  added     patches/fix.patch", "Added fix.patch"]
    origin = f"Origin: fix.patch, sha256:{hashlib.sha256(FIX.encode()).hexdigest()}"
    assert (bench.kit / "patches/fix.patch").read_text() == f"{origin}\n\n{FIX}"
    assert fingerprint(bench.site) == before


@pytest.mark.parametrize(
    "content",
    [
        FIX.encode("utf-16"),
        FIX.encode("utf-8-sig"),
        FIX.replace("\n", "\r\n"),
        MAIL,
        FIX[:-1],
        ENCODED,
    ],
    ids=["utf-16", "mark", "crlf", "mail", "no final newline", "base64"],
)
def test_the_header_leaves_each_form_as_apply_reads_it(bench, graft, saved, content):
    assert graft("add", saved(content)).code == 0
    bench.apply()
    assert bench.read("vllm/core.py") == FIXED_CORE


def test_a_mail_stays_one_and_an_origin_is_kept(bench, graft, saved):
    graft("add", saved(MAIL, "0001 my fix.mbox"))
    graft("add", saved(f"origin: a colleague\n\n{SECOND}"))
    mail, plain = read_kit(bench.kit).diffs
    assert (mail.name, mail.header.summary) == ("patches/0001-my-fix.patch", "Fix step five")
    assert mail.content.startswith(b"From aaaa")
    assert plain.content.decode() == f"origin: a colleague\n\n{SECOND}"


def test_it_says_what_it_left_out(bench, graft, saved):
    parts = [
        ("csrc/a.cu", "a\n", "b\n"),
        ("vllm/core.py", CORE, FIXED_CORE),
        ("tests/t.py", "", "x\n"),
    ]
    path = saved("".join(in_git_form(*part) for part in parts))
    refused = graft("add", path)
    assert (refused.code, "--exclude" in refused.err) == (1, True)
    assert graft("add", path, "--exclude", "typo").code == 2
    run = graft("add", path, "--exclude", "csrc")
    assert "skipped tests/t.py" in run.out
    assert "excluded csrc/a.cu" in run.out
    assert "Excluded: csrc/a.cu\n" in (bench.kit / "patches/fix.patch").read_text()
    bench.apply()
    assert bench.read("vllm/core.py") == FIXED_CORE


@pytest.mark.parametrize("series", [None, "# ours\r\nz.patch -p1", "z.patch\n".encode("utf-16")])
def test_it_goes_last_whatever_its_name(bench, graft, saved, series):
    bench.add({"patches/z.patch": FIX} | ({"patches/series": series} if series else {}))
    assert graft("add", saved(SECOND), "--name", "a").code == 0
    assert [d.name for d in read_kit(bench.kit).diffs] == ["patches/z.patch", "patches/a.patch"]
    if isinstance(series, str):
        assert (bench.kit / "patches/series").read_bytes() == f"{series}\r\na.patch\r\n".encode()


@pytest.mark.parametrize(
    ("flags", "folder"), [([], f"patches/{RELEASE}"), (["--shared"], "patches")]
)
def test_a_kit_with_release_folders(bench, graft, saved, flags, folder):
    (bench.kit / "patches" / RELEASE).mkdir()
    assert (
        graft("add", saved(FIX), "--json", *flags).json["change"]["name"] == f"{folder}/fix.patch"
    )


def test_a_quilt_folder_stays_one(bench, graft, saved):
    (bench.kit / "patches").rmdir()
    bench.add({"z.patch": FIX})
    assert "`graft pin" in graft("add", saved(SECOND)).err
    bench.pin()
    assert graft("add", saved(SECOND)).code == 0
    assert (bench.kit / "series").read_text() == "z.patch\nfix.patch\n"


def test_a_name_is_never_overwritten_unasked(bench, graft, saved):
    graft("add", saved(FIX))
    before = fingerprint(bench.kit)
    assert graft("add", saved(FIX), "--json").json["state"] == "unchanged"
    other = saved(FIX.replace("return 50", "return 55"))
    assert "--replace" in graft("add", other).err
    assert graft("add", other, "--replace", "--dry-run").code == 0
    assert fingerprint(bench.kit) == before
    assert graft("add", other, "--replace", "--json").json["state"] == "replaced"
    assert "return 55" in (bench.kit / "patches/fix.patch").read_text()


@pytest.mark.parametrize(
    "content",
    ["", "<!DOCTYPE html><p>hi", FIX.replace("step_6", "x"), FIX.replace("return 50", "return (")],
    ids=["empty", "page", "context", "syntax"],
)
def test_what_apply_refuses_is_refused_for_the_same_cause(bench, graft, saved, content):
    before = fingerprint(bench.kit)
    run = graft("add", saved(content), "--json")
    assert (run.code, fingerprint(bench.kit)) == (1, before)
    assert "graft apply" not in run.err
    bench.add({"patches/fix.patch": content})
    assert run.json["errors"][0]["message"] == bench.refusal().problems[0].message


def test_the_hint_can_be_pasted_once_the_diff_is_mended(bench, graft, saved):
    run = graft("add", saved(FIX.replace("step_6", "x"), "my fix.diff"), "--name", "mine")
    saved(FIX, "my fix.diff")
    assert main(shlex.split(run.err.splitlines()[-1].split("`")[-2])[1:]) == 0
    assert (bench.kit / "patches/mine.patch").exists()


@pytest.mark.parametrize(
    "words", [["missing"], ["."], ["-"], ["-", "--name", "../out"], ["ftp://x"]]
)
def test_bad_usage(graft, words):
    assert graft("add", *words).code == 2


def test_standard_input_starts_a_kit_only_where_asked(bench, graft, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(FIX.encode())))
    assert main(["add", "-", "--name", "fix", "--site", str(bench.site)]) == 2
    assert graft("add", "missing", "--kit", "new").code == 2
    assert not (tmp_path / "new").exists()
    assert graft("add", "-", "--name", "fix", "--kit", "new").code == 0
    assert (tmp_path / "new/patches/fix.patch").read_text().endswith(FIX)


def test_a_diff_that_changes_nothing_is_stored_with_a_warning(graft, saved):
    graft("add", saved(FIX))
    run = graft("add", saved(FIX), "--name", "again")
    assert run.out.endswith("Added fix.patch as again.patch\n")
    assert "warning: patches/again.patch changes nothing" in run.err


def test_adding_a_commented_out_diff_says_that_it_is_back(bench, graft, saved):
    write_files(bench.kit, {"patches/fix.patch": FIX, "patches/series": "# fix.patch\n"})
    run = graft("add", saved(FIX), "--replace")
    assert "patches/fix.patch was commented out" in run.err
    assert [diff.name for diff in read_kit(bench.kit).diffs] == ["patches/fix.patch"]
