"""Diffs as users have them: the same result as a clean one, or a refusal that names the cause."""

import base64
import codecs
import quopri

from tests.install.sites import CORE, FIX, FIXED_CORE, STOCK
from tests.kit.builders import unified

FILE_HEADER = "--- a/vllm/core.py\n+++ b/vllm/core.py\n"
HUNK = FIX.split("\n", 2)[2]
BODY = HUNK.split("\n", 1)[1]
GIT = f"diff --git a/vllm/core.py b/vllm/core.py\nindex 1111111..2222222 100644\n{FIX}"
SITE = "/usr/local/lib/python3.12/dist-packages"
TEST_EDIT = unified("tests/test_core.py", "a\n", "b\n")
NEW_TEST = unified("tests/test_new.py", None, "A = 1\n")


def named(old: str, new: str | None = None) -> str:
    return f"--- {old}\n+++ {new or old}\n{HUNK}"


def headed(header: str) -> str:
    return f"{FILE_HEADER}{header}\n{BODY}"


def mail(diff: str) -> str:
    return (
        f"From {'0' * 40} Mon Sep 17 00:00:00 2001\nFrom: A <a@example.com>\n"
        "Subject: [PATCH] Fix it\n\n- one\n+ two\n---\n vllm/core.py | 2 +-\n\n"
        f"{diff}-- \n2.39.5\n\n"
    )


def encoded_mail(diff: str, encoding: str, encode) -> str:
    headers, _, body = mail(diff).partition("\n\n")
    return f"{headers}\nContent-Transfer-Encoding: {encoding}\n\n{encode(body.encode()).decode()}"


def made_in(old: str, new: str, diff: str) -> str:
    return diff.replace("--- a/", f"--- {old}/").replace("+++ b/", f"+++ {new}/")


HALFWAY = CORE.replace("return 5\n", "return 7 * 7\n")
SAME_AS_CLEAN = {
    "git": GIT,
    "no prefix": named("vllm/core.py"),
    "dot prefix": named("./vllm/core.py"),
    "package relative": named("a/core.py", "b/core.py"),
    "absolute": named(f"{SITE}/vllm/core.py"),
    "absolute checkout": named("/tools/vllm/vllm/core.py"),
    "source release": named("vllm-1.2.3.orig/vllm/core.py", "vllm-1.2.3/vllm/core.py"),
    "orig": named("vllm/core.py.orig", "vllm/core.py"),
    "absolute and bare": named(f"{SITE}/vllm/core.py", "envs.py"),
    "backslashes": named("a\\vllm\\core.py"),
    "timestamps": named("vllm/core.py\t2025-01-02 03:04:05.000000000 +0000"),
    "timestamps after spaces": named("vllm/core.py    2025-01-02 03:04:05"),
    "epoch timestamps": named("vllm/core.py\t1970-01-01 00:00:00.000000000 +0000"),
    "crlf": GIT.replace("\n", "\r\n"),
    "cr": GIT.replace("\n", "\r"),
    "byte-order mark": codecs.BOM_UTF8 + FIX.encode(),
    "utf-16": GIT.replace("\n", "\r\n").encode("utf-16"),
    "latin-1 prose": b"Corrig\xe9\n" + FIX.encode(),
    "no final newline": FIX.rstrip("\n"),
    "blank context without its space": FIX.replace("\n \n", "\n\n").replace("\n \n", "\n\n"),
    "trailing blank lines": FIX + "\n\n",
    "prose": f"Fixes a thing.\n***************\n\n{FIX}\nThanks!\n",
    "code fence": f"```diff\n{FIX}```\n",
    "mail": mail(GIT),
    "mailbox": mail(unified("vllm/core.py", CORE, HALFWAY))
    + mail(unified("vllm/core.py", HALFWAY, FIXED_CORE)),
    "moved": headed("@@ -119,7 +119,7 @@ def other():"),
    "bare header": headed("@@"),
    "counts too low": headed("@@ -19,2 +19,2 @@"),
    "counts too high": headed("@@ -19,9 +19,12 @@"),
    "counts too high in a mail": mail(headed("@@ -19,9 +19,12 @@")),
    "counts that end at a blank line": headed("@@ -19,4 +19,4 @@"),
    "counts that end at a bare blank line": headed("@@ -19,4 +19,4 @@").replace("\n \n", "\n\n"),
    "counts too high before another file": headed("@@ -19,9 +19,12 @@").removesuffix(
        " \n \n def step_6():\n"
    )
    + TEST_EDIT,
    "bare header with a second mark": headed("@@ @@"),
    "bare header with dots": headed("@@ ... @@"),
    "bare header and prose": headed("@@") + "\nThat should do it.\n",
    "indented prose after it": FIX + "\n    pytest tests/test_core.py\n",
    "a heading of pluses": f"+++ Summary +++\nFixes a thing.\n\n{FIX}",
    "a message that quotes a hunk": mail(GIT).replace("- one", "@@ -1 +1 @@\n-one"),
    "quoted-printable mail": encoded_mail(GIT + TEST_EDIT, "quoted-printable", quopri.encodestring),
    "base64 mail": encoded_mail(GIT, "base64", base64.encodebytes),
    "mailbox with a commit for the tests": mail(TEST_EDIT) + mail(GIT),
    "joined files with byte-order marks": f"\ufeff{TEST_EDIT}\ufeff{FIX}",
    "utf-16 big-endian": codecs.BOM_UTF16_BE + GIT.encode("utf-16-be"),
    "utf-16 without its mark": GIT.encode("utf-16-le"),
    "crlf twice": GIT.replace("\n", "\r\r\n"),
    "bare orig": named("core.py.orig", "core.py"),
    "new suffix": named("vllm/core.py", "vllm/core.py.new"),
    "a copy in another folder": named("/tmp/core_before.py", "core.py"),
    "windows install": named("C:\\venv\\Lib\\site-packages\\vllm\\core.py"),
    "quilt in site-packages": made_in("site-packages.orig", "site-packages", FIX),
    "quilt in the package": named("vllm.orig/core.py", "vllm/core.py"),
    "two copies of the package": named("before/core.py", "after/core.py"),
    "quilt in a checkout, with tests": made_in("vllm.orig", "vllm", TEST_EDIT + FIX),
    "quilt in a fork, with new tests": made_in("fork.orig", "fork", NEW_TEST + FIX),
    "absolute checkout, with tests": made_in("/src/vllm", "/src/vllm", NEW_TEST + FIX),
    "with litter": FIX
    + unified("vllm/core.py.orig", None, CORE)
    + "Binary files a/vllm/__pycache__/core.pyc and b/vllm/__pycache__/core.pyc differ\n",
    "with docs, examples and benchmarks": FIX
    + "".join(
        unified(f"{top}/vllm/a.py", None, "(\n") for top in ("docs", "examples", "benchmarks")
    ),
    "with tests": TEST_EDIT + FIX,
    "with a picture in the docs": GIT
    + "diff --git a/docs/a.png b/docs/a.png\nnew file mode 100644\nindex 0000000..1111111\n"
    + "Binary files /dev/null and b/docs/a.png differ\n",
}

REFUSED = {
    "empty": ("", "no unified diff"),
    "web page": ("<!DOCTYPE html>\n<html>" + FIX, "web page"),
    "context differs": (FIX.replace("step_6", "step_six"), "context differs at line 25"),
    "padded by a terminal": (FIX.replace("\n", "  \n"), "end in spaces"),
    "whitespace differs": (FIX.replace("-    return", "-\treturn"), "context differs"),
    "only tests": (TEST_EDIT, "nothing in this diff applies"),
    "csrc": (FIX + unified("csrc/a.cu", "a\n", "b\n"), "a wheel cannot take"),
    "cmake": (unified("CMakeLists.txt", "a\n", "b\n"), "a wheel cannot take"),
    "requirements": (FIX + unified("requirements/a.txt", "a\n", "b\n"), "not part of the vllm"),
    "unknown new folder": (unified("elsewhere/a.py", None, "A = 1\n"), "not part of the vllm"),
    "other package": (named(f"{SITE}/torch/vllm/core.py"), "not part of the vllm package"),
    "dot dot": (unified("vllm/../evil.py", None, "A = 1\n"), "leaves the package"),
    "moved target": (named("vllm/model.py"), "moved to vllm/config/model.py"),
    "now a package": (named("vllm/config.py"), "moved to vllm/config/__init__.py"),
    "bad syntax": (FIX.replace("return 50", "return ("), "does not compile: line"),
    "cut off": (FIX.partition("+    return")[0], "cut off"),
    "new file cut off": (unified("vllm/n.py", None, "A = 1\nB = 2\n")[:-7], "cut off"),
    "wrapped": (FIX.replace("return 50", "return\n50"), "wrapped"),
    "stray addition": (FIX + "\n+EXTRA = 1\n", "header leaves it out"),
    "no file header": (HUNK, "not part of a whole file diff"),
    "no hunks": (GIT.partition("@@")[0], "has no hunks"),
    "no context": (unified("vllm/core.py", CORE, CORE + "A = 1\n", 0), "no context"),
    "context diff": ("*** a\n--- b\n***************\n*** 1 ****\n! a\n", "only unified"),
    "merge diff": ("diff --cc vllm/core.py\n", "only unified"),
    "binary": ("diff --git a/vllm/a.so b/vllm/a.so\nGIT binary patch\nliteral 1\n", "binary"),
    "symlink": (
        "diff --git a/vllm/l b/vllm/l\nnew file mode 120000\n" + unified("vllm/l", None, "/etc"),
        "symlink",
    ),
    "adds what exists": (unified("vllm/core.py", None, "A = 1\n"), "exists with other content"),
    "adds over a folder": (unified("vllm/config", None, "A = 1\n"), "is a folder"),
    "adds below a file": (unified("vllm/core.py/a.py", None, "A = 1\n"), "is a file"),
    "deletes part": (unified("vllm/config/model.py", "class Model:\n", None), "holds more"),
    "web page behind a comment": ("<!-- saved from url -->\n<html>\n" + FIX, "web page"),
    "only blank lines": ("\r\n \n", "no unified diff"),
    "coloured": ("".join(f"\x1b[1m{line}\n" for line in FIX.splitlines()), "--no-color"),
    "cmake module": (FIX + unified("cmake/utils.cmake", "a\n", "b\n"), "a wheel cannot take"),
    "csrc in a checkout": (
        made_in("vllm.orig", "vllm", FIX + unified("csrc/new.cu", None, "a\n")),
        "a wheel cannot take",
    ),
    "only tests and a script": (NEW_TEST + unified("run.py", None, "A = 1\n"), "not part of the"),
    "renamed target": (
        unified("vllm/old_name.py", STOCK["vllm/envs.py"], "A = 1\n"),
        "moved to vllm/envs.py",
    ),
    "moved code": (
        unified("vllm/core.py", STOCK["vllm/envs.py"], "A = 1\n"),
        "the code may have moved to vllm/envs.py",
    ),
    "deletes a file that has moved": (
        unified("vllm/old_name.py", STOCK["vllm/envs.py"], None),
        "moved to vllm/envs.py",
    ),
    "fits twice": (f"{FILE_HEADER}@@\n \n+# note\n \n", "fits 12 places"),
    "moved and fits twice": (f"{FILE_HEADER}@@ -90,2 +90,3 @@\n \n+# note\n \n", "fits 12 places"),
    "a line that is only elsewhere": (
        f"{FILE_HEADER}@@ -2 +2 @@\n-    return None\n+    return 7\n",
        "none of its lines",
    ),
    "return outside a function": (
        FIX.replace("+    return 50", "+    pass\n+return"),
        "not compile",
    ),
    "bad json": (unified("vllm/tuned.json", None, '{"a": 1,}\n'), "does not compile"),
    "never imported": (unified("vllm/config.py", None, "A = 1\n"), "never this file"),
    "hides a folder": (unified("vllm/lonely.py", None, "A = 1\n"), "would hide the folder"),
    "a folder in a file's place": (
        unified("vllm/envs.py", STOCK["vllm/envs.py"], None) + unified("vllm/envs.py/a", None, "a"),
        "is a file",
    ),
    "dot dot in a rename": (
        "diff --git a/vllm/core.py b/x\nrename from vllm/core.py\nrename to vllm/../x\n",
        "leaves the package",
    ),
    "absolute path elsewhere": (named("/opt/app/core.py"), "not part of the vllm package"),
    "our own files": (unified("vllm/_graft/a.py", None, "A = 1\n"), "cannot change this path"),
}

MODEL, SHAPE, ONLY = "vllm/config/model.py", "vllm/config/shape.py", "vllm/lonely/only.py"
NEW, RESIZED = "vllm/new.py", STOCK[MODEL].replace("1", "2")
NEW_HEADER = f"--- a/{NEW}\n+++ b/{NEW}\n"


def git_header(old: str, new: str, *fields: str) -> str:
    return "".join(f"{line}\n" for line in (f"diff --git a/{old} b/{new}", *fields))


def moved(verb: str, old: str, new: str) -> str:
    return git_header(old, new, "similarity index 60%", f"{verb} from {old}", f"{verb} to {new}")


# Each diff, and the files that it leaves. None is one that is gone.
OPERATIONS = {
    "new in a new folder": (
        unified("vllm/a/b/n.py", None, "É = 1\n"),
        {"vllm/a/b/n.py": "É = 1\n"},
    ),
    "new without /dev/null": (unified(NEW, "", "A = 1\n"), {NEW: "A = 1\n"}),
    "new without a final newline": (unified(NEW, None, "A = 1"), {NEW: "A = 1"}),
    "new under a bare header": (f"{NEW_HEADER}@@\n+A = 1\n", {NEW: "A = 1\n"}),
    "new from line 1": (f"{NEW_HEADER}@@ -1,0 +1 @@\n+A = 1\n", {NEW: "A = 1\n"}),
    "new and miscounted": (
        f"{NEW_HEADER}@@ -0,0 +1,9 @@\n+A = 1\n{FIX}",
        {NEW: "A = 1\n", "vllm/core.py": FIXED_CORE},
    ),
    "new from crlf": (unified(NEW, None, "A = 1\n").replace("\n", "\r\n"), {NEW: "A = 1\n"}),
    "new through PowerShell": (
        unified(NEW, None, "# µs → 秒\n").encode().decode("cp437").encode("utf-16"),
        {NEW: "# µs → 秒\n"},
    ),
    "new in utf-16": (unified(NEW, None, "# é → 秒\n").encode("utf-16"), {NEW: "# é → 秒\n"}),
    "new in a quoted-printable mail": (
        encoded_mail(unified(NEW, None, "É = 1\n"), "quoted-printable", quopri.encodestring),
        {NEW: "É = 1\n"},
    ),
    "new within the package": (
        unified("config/n.py", None, "A = 1\n"),
        {"vllm/config/n.py": "A = 1\n"},
    ),
    "new with a backup's suffix": (unified("vllm/a.new", None, "a\n"), {"vllm/a.new": "a\n"}),
    "new and empty": (
        git_header("vllm/a b.py", "vllm/a b.py", "new file mode 100644"),
        {"vllm/a b.py": ""},
    ),
    "new with a quoted name": (
        '--- /dev/null\n+++ "b/vllm/\\303\\251.txt"\n@@ -0,0 +1 @@\n+a\n',
        {"vllm/é.txt": "a\n"},
    ),
    "fills an empty file": (
        unified("vllm/config/__init__.py", "", "A = 1\n"),
        {"vllm/config/__init__.py": "A = 1\n"},
    ),
    "drops the final newline": (unified(ONLY, "ONLY = 1\n", "ONLY = 1"), {ONLY: "ONLY = 1"}),
    "miscounted at the end of a file": (
        unified(MODEL, STOCK[MODEL], RESIZED).replace("-1,2 +1,2", "-1,8 +1,9"),
        {MODEL: RESIZED},
    ),
    "deletion": (unified(ONLY, STOCK[ONLY], None), {ONLY: None}),
    "deletion by diff -N": (
        f"--- {ONLY}\n+++ {ONLY}\t1970-01-01 00:00:00 +0000\n@@ -1 +0,0 @@\n-ONLY = 1\n",
        {ONLY: None},
    ),
    "rename": (moved("rename", MODEL, SHAPE), {MODEL: None, SHAPE: STOCK[MODEL]}),
    "rename with an edit": (
        moved("rename", MODEL, SHAPE)
        + unified(MODEL, STOCK[MODEL], RESIZED).replace(f"b/{MODEL}", f"b/{SHAPE}"),
        {MODEL: None, SHAPE: RESIZED},
    ),
    "module to package": (
        moved("rename", "vllm/core.py", "vllm/core/__init__.py"),
        {"vllm/core.py": None, "vllm/core/__init__.py": CORE},
    ),
    "copy of a file that the commit edits": (
        unified(MODEL, STOCK[MODEL], RESIZED) + moved("copy", MODEL, SHAPE),
        {MODEL: RESIZED, SHAPE: STOCK[MODEL]},
    ),
    "copy of an earlier commit's result": (
        mail(unified(MODEL, STOCK[MODEL], RESIZED)) + mail(moved("copy", MODEL, SHAPE)),
        {MODEL: RESIZED, SHAPE: RESIZED},
    ),
}

EARLIER = CORE.replace("return 5\n", "return 'earlier'\n")
EARLIEST = CORE.replace("return 5\n", "return 'earliest'\n")
# Each diff has `FIX` last, after changes that the release has. The number is that of their notes.
PARTLY_UPSTREAM = {
    "edit": (unified(MODEL, RESIZED, STOCK[MODEL]) + FIX, 1),
    "new file": (unified(MODEL, None, STOCK[MODEL]) + FIX, 1),
    "deletion": (unified("vllm/gone.py", "def function_that_is_gone(): ...\n", None) + FIX, 1),
    "rename": (moved("rename", SHAPE, MODEL) + FIX, 1),
    "move as a deletion and a new file": (
        unified("vllm/old_name.py", STOCK["vllm/envs.py"], None)
        + unified("vllm/envs.py", None, STOCK["vllm/envs.py"])
        + FIX,
        2,
    ),
    "commits that rewrite each other": (
        mail(unified("vllm/core.py", EARLIEST, EARLIER))
        + mail(unified("vllm/core.py", EARLIER, CORE))
        + mail(FIX),
        2,
    ),
    "a new file and a commit on it": (
        mail(unified(MODEL, None, RESIZED))
        + mail(unified(MODEL, RESIZED, STOCK[MODEL]))
        + mail(FIX),
        2,
    ),
}
