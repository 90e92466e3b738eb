"""Seeded properties: a diff of random edits gives what `git apply` gives, and revert undoes it."""

import os
import random
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.install.sites import STOCK, fingerprint, untrue_rows, write_wheel
from tests.kit.builders import unified, write_files

pytestmark = pytest.mark.skipif(not shutil.which("git"), reason="needs git")

SEEDS = range(int(os.environ.get("GRAFT_TEST_SEEDS", "8")))
FILES_PER_SEED = 25
# Lines that look like a diff's own, or that some way of splitting text would split.
AWKWARD = [
    *("", "", " ", "\t", "--", "-- ", "-- a/x", "++ b/x", "@@ -1 +1 @@", "diff --git a/x b/x"),
    *(
        "\\ No newline at end of file",
        "From me",
        "é → 秒",
        "\f",
        "\x1c",
        "\u2028",
        "a\rb",
        "\ufeff",
    ),
]
FOLDERS = ["vllm", "vllm/config", "vllm/a folder", "vllm/données", "vllm/tests", "vllm/b/vllm"]
GIT_DIFFS = [
    ["diff", "HEAD~"],
    ["diff", "HEAD~", "-U1", "--patience"],
    ["diff", "HEAD~", "-U9", "--histogram", "--no-renames"],
    ["diff", "HEAD~", "--find-copies-harder", "--stat", "--patch"],
    ["show"],
    ["format-patch", "--stdout", "HEAD~3"],
]


def git(folder: Path, *arguments: str, given: bytes | None = None) -> bytes:
    settings = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_SYSTEM": os.devnull}
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    return subprocess.run(
        ["git", *identity, *arguments],
        cwd=folder,
        input=given,
        env={"PATH": os.environ["PATH"], **settings},
        stdout=subprocess.PIPE,
        check=True,
    ).stdout


class Editor:
    """Makes random files, with few or many distinct lines, and edits them."""

    def __init__(self, seed: int) -> None:
        self.rng = random.Random(seed)
        self.words = AWKWARD + [f"line {n}" for n in range(self.rng.choice([2, 20, 2000]))]

    def name(self) -> str:
        return f"{self.rng.choice(FOLDERS)}/{self.rng.getrandbits(32):x}.txt"

    def text(self) -> str:
        end = self.rng.choice(["\n", "\n", "\n", "\r\n"])
        return self._joined(self._lines(self.rng.choice([1, 3, 30, 200])), end)

    def edited(self, text: str) -> str:
        end = "\r\n" if "\r\n" in text else "\n"
        lines = text.removesuffix(end).split(end)
        for _ in range(self.rng.randint(1, 6)):
            at, source = (self.rng.randint(0, len(lines)) for _ in range(2))
            copied = lines[source : source + self.rng.randrange(8)]
            fresh = self._lines(self.rng.randrange(5))
            lines[at : at + self.rng.randrange(4)] = self.rng.choice([copied, fresh])
        return self._joined(lines, end)

    def commit(self, work: Path) -> None:
        for path in sorted(work.glob("vllm/**/*.txt")):
            action = self.rng.choice(["edit"] * 6 + ["keep", "delete", "rename", "copy", "mode"])
            text = path.read_bytes().decode()
            if action in ("delete", "rename"):
                path.unlink()
            if action in ("rename", "copy"):
                write_files(work, {self.name(): self.rng.choice([text, self.edited(text)])})
            elif action == "edit":
                path.write_bytes(self.edited(text).encode())
            elif action == "mode":
                path.chmod(path.stat().st_mode ^ 0o111)
        write_files(work, {self.name(): self.text(), self.name(): ""})
        git(work, "add", "--all")
        git(work, "commit", "--quiet", "--message", "Edit at random")

    def _lines(self, count: int) -> list[str]:
        return [self.rng.choice(self.words) for _ in range(count)]

    def _joined(self, lines: list[str], end: str) -> str:
        return end.join(lines) + self.rng.choice([end, end, end, ""])


def texts(root: Path) -> dict[str, tuple[bytes, bool]]:
    paths = root.glob("vllm/**/*.txt")
    return {
        str(p.relative_to(root)): (p.read_bytes(), bool(p.stat().st_mode & 0o100)) for p in paths
    }


def assert_like_git(bench, work: Path, diff: bytes) -> None:
    """`work` and the bench's site start with the same text files."""
    stock = fingerprint(bench.site)
    # `git am` runs `git apply` on each commit of a mailbox in turn.
    command = ["am", "--keep-cr"] if diff.startswith(b"From ") else ["apply"]
    git(work, *command, "--whitespace=nowarn", given=diff)
    (change,) = bench.add({"patches/random.patch": diff}).apply().plan.changes
    assert texts(bench.site) == texts(work)
    assert change.notes == []
    assert untrue_rows(bench.site) == set()
    bench.revert()
    assert fingerprint(bench.site) == stock


@pytest.fixture
def start(bench, tmp_path, seed, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    editor = Editor(seed)
    files = {editor.name(): editor.text() for _ in range(FILES_PER_SEED)}
    write_wheel(bench.site, files=STOCK | files)
    work = write_files(tmp_path / "work", files)
    git(work, "init", "--quiet")
    return editor, work, files


@pytest.mark.parametrize("seed", SEEDS)
def test_a_diff_by_git(bench, start, seed):
    editor, work, _ = start
    git(work, "add", "--all")
    git(work, "commit", "--quiet", "--message", "Start")
    command = GIT_DIFFS[seed % len(GIT_DIFFS)]
    commits = 3 if command[0] == "format-patch" else 1
    for _ in range(commits):
        editor.commit(work)
    diff, wanted = git(work, *command), texts(work)
    git(work, "reset", "--quiet", "--hard", f"HEAD~{commits}")
    assert_like_git(bench, work, diff)
    assert texts(work) == wanted


@pytest.mark.parametrize("seed", SEEDS)
def test_a_diff_by_difflib(bench, start):
    editor, work, files = start
    context = editor.rng.randint(1, 5)
    diffs = (unified(name, text, editor.edited(text), context) for name, text in files.items())
    assert_like_git(bench, work, "".join(diffs).encode())
