"""Reads git diffs, plain unified diffs and mailboxes into one edit per file."""

from __future__ import annotations

import codecs
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from vllm_graft.errors import GraftError, refusal
from vllm_graft.kit.hunk import CUT_OFF, REGENERATE, Hunk, read_hunk, starts_file
from vllm_graft.kit.limits import MAX_NAME_LENGTH, require_counts, require_size
from vllm_graft.kit.mail import MAIL_START, decode_mails
from vllm_graft.kit.text import decode, encode

_GIT_START = "diff --git "
_NOTABLE = ("diff --", "--- ", "+++ ", "@@", "From ", "Binary files ", "*" * 15)
_MARKS = (" ", "+", "-")
_GIT_FIELD = re.compile(
    r"(old mode|new mode|new file mode|deleted file mode|(?:rename|copy) (?:from|to)"
    r"|(?:dis)?similarity index|index) (.+)"
)
_QUOTED = r'"(?:[^"\\]|\\[0-3][0-7]{2}|\\[abfnrtv"\\])*"'
_TIMESTAMP = re.compile(r"\t.*| +(\d{4}-\d\d-\d\d |\w{3} \w{3} +\d+ )\d\d:\d\d.*")
_EPOCH = re.compile(r"\s(1970-01-01|1969-12-31) \d\d:[03]0:00(\.0+)? [-+]\d{4}$")
_BINARY = re.compile(r"GIT binary patch|Binary files (?=.* differ\s*$)(.+?) and (.+) differ")
_OTHER_FORMAT = re.compile(r"diff --(cc|combined) |\*{15}$")
_HTML = re.compile(r"\s*(<[?!][^>]*>\s*){0,9}<(!doctype html|html|head|body)\b", re.IGNORECASE)
_ONLY_IN = re.compile(r"^Only in ([^:\n]+): (.+\.py)\r?$", re.MULTILINE)
_REGULAR_FILE_MODES = ("100644", "100755", "100664")


@dataclass
class FileEdit:
    """What a diff does to one file. Names are as written; None stands for no file.

    `unsupported` says why the edit cannot be applied. That is an error only if the file turns out
    to belong to the package.
    """

    old_name: str | None
    new_name: str | None
    hunks: list[Hunk] = field(default_factory=list)
    renames: bool = False
    copies: bool = False
    executable: bool | None = None
    unsupported: str | None = None

    @property
    def name(self) -> str:
        return self.new_name or self.old_name or "/dev/null"

    def inverse(self) -> FileEdit:
        """The edit that undoes this one."""
        return replace(
            self,
            old_name=self.new_name,
            new_name=self.old_name,
            hunks=[hunk.inverse() for hunk in self.hunks],
            executable=not self.executable if self.changes_mode else self.executable,
            unsupported="a copy in reverse" if self.copies else self.unsupported,
        )

    @property
    def changes_mode(self) -> bool:
        return self.executable is not None and None not in (self.old_name, self.new_name)


def parse_diff(content: bytes) -> list[FileEdit]:
    """The edits in a diff, in order. Prose around them is passed over."""
    require_size(len(content))
    text = decode_mails(decode(content))
    require_counts(text)
    if _HTML.match(text):
        raise refusal(
            "this is a saved web page, not a diff",
            "download the raw diff (add .diff to a pull request's URL), then run `graft apply`",
        )
    lines = _split(text)
    edits: list[FileEdit] = []
    index = commit_start = 0
    while index < len(lines):
        line = lines[index]
        if not line.startswith(_NOTABLE):
            index += 1
        elif MAIL_START.match(line):
            index, commit_start = _after_message(lines, index), len(edits)
        elif line.startswith(_GIT_START) or starts_file(lines, index):
            edit, index = _read_file(lines, index)
            # A copy is of its source as that was before the commit.
            edits.insert(commit_start if edit.copies else len(edits), edit)
        else:
            _require_prose(lines, index)
            if (binary := _BINARY.match(line)) and binary[1]:
                edits.append(FileEdit(binary[1], binary[2], unsupported="a binary change"))
            index += 1
    if not edits:
        cause = ": it has colour codes, so pass --no-color to git" if "\x1b[" in text else ""
        raise refusal(f"this file holds no unified diff{cause}", REGENERATE)
    if text[-1] not in "\r\n" and lines[-1].startswith("+"):
        _require_whole(edits[-1])
    return edits


def files_left_out(content: bytes) -> list[str]:
    """The modules that `diff -r` without -N names, but does not show."""
    text = decode(content)
    return (
        [f"{found[1]}/{found[2]}" for found in _ONLY_IN.finditer(text)] if "Only in" in text else []
    )


def _split(text: str) -> list[str]:
    """Lines without their ends. A CR stays only where it belongs to the patched file."""
    end = "\n" if "\n" in text else "\r"
    # Diffs that were joined with `cat` each bring their own byte-order mark.
    lines = text.replace(f"{end}\ufeff", end).removesuffix(end).split(end)
    if any(line.startswith(("@@", _GIT_START)) and line.endswith("\r") for line in lines):
        return [line.removesuffix("\r") for line in lines]
    return lines


def _require_whole(edit: FileEdit) -> None:
    """Refuse a diff that stops within an added line, where its last header promises more."""
    if edit.hunks and edit.hunks[-1].old_start is not None and not edit.hunks[-1].counted:
        raise refusal(f"it {CUT_OFF}", REGENERATE, file=edit.name, hunk=len(edit.hunks))


def _after_message(lines: Sequence[str], index: int) -> int:
    """The end of a mail's headers and commit message, which may quote anything but a whole diff."""
    for end in range(index + 1, len(lines)):
        line = lines[end]
        if line == "---" or line.startswith(_GIT_START) or starts_file(lines, end):
            return end
        if MAIL_START.match(line):
            break
    return index + 1


def _require_prose(lines: Sequence[str], index: int) -> None:
    """Refuse a line between files that shows a change which would be passed over."""
    line, following = lines[index], _line(lines, index + 1)
    # A row of stars may be only a rule, and `+++` a heading.
    if _OTHER_FORMAT.match(line) and (line[0] != "*" or following.startswith("*** ")):
        raise refusal(f"line {index + 1}: only unified diffs are supported", REGENERATE)
    opens_file = line.startswith("+++ ") and lines[index - 1].startswith("--- ")
    if opens_file or line.startswith("@@ -") or (line[0] == "@" and following[:1] in _MARKS):
        raise refusal(f"line {index + 1} is not part of a whole file diff", REGENERATE)


def _line(lines: Sequence[str], index: int) -> str:
    return lines[index] if index < len(lines) else ""


def _read_file(lines: Sequence[str], index: int) -> tuple[FileEdit, int]:
    first = index
    if lines[index].startswith(_GIT_START):
        edit, index = _read_git_header(lines, index)
    else:
        edit = FileEdit(None, None)
    if starts_file(lines, index) and _continues(edit, lines, index):
        if not (edit.renames or edit.copies):
            edit.old_name, edit.new_name = _name(lines[index]), _name(lines[index + 1])
        dated_as_absent = _EPOCH.search(lines[index + 1][-50:])
        index += 2
        while index < len(lines) and lines[index].startswith("@@"):
            try:
                hunk, index = read_hunk(lines, index, len(edit.hunks) + 1)
            except GraftError as error:
                raise error.within(file=edit.name) from None
            edit.hunks.append(hunk)
        # `diff -N` dates a missing file at the epoch, but so do reproducible builds every file.
        if dated_as_absent and not any(hunk.new or hunk.new_start for hunk in edit.hunks):
            edit.new_name = None
    elif index < len(lines) and _BINARY.match(lines[index]):
        edit.unsupported = "a binary change"
        index += 1
    elif _lacks_content(edit) or (
        _line(lines, index).startswith("--- ") and not starts_file(lines, index)
    ):
        raise refusal(f"the file header at line {first + 1} has no hunks", REGENERATE)
    if edit.old_name is None and edit.new_name is None:
        raise refusal(f"the file header at line {first + 1} names no file", REGENERATE)
    if (edit.renames or edit.copies) and None in (edit.old_name, edit.new_name):
        raise refusal(f"the file header at line {first + 1} contradicts itself", REGENERATE)
    return edit, index


def _continues(edit: FileEdit, lines: Sequence[str], index: int) -> bool:
    """Whether `---` and `+++` belong to the git header above, or open a diff that was appended."""
    if not (edit.renames or edit.copies or edit.executable is not None):
        return True
    names = (_name(line) or "" for line in lines[index : index + 2])
    return edit.name.rpartition("/")[2] in (name.rpartition("/")[2] for name in names)


def _lacks_content(edit: FileEdit) -> bool:
    """Whether a git header with no hunks after it says nothing by itself either."""
    says_enough = edit.renames or edit.copies or edit.unsupported or edit.executable is not None
    return not says_enough and edit.new_name is not None


def _read_git_header(lines: Sequence[str], index: int) -> tuple[FileEdit, int]:
    edit = FileEdit(*_git_names(lines[index].removeprefix(_GIT_START)))
    index += 1
    while index < len(lines) and (match := _GIT_FIELD.fullmatch(lines[index].rstrip())):
        key, value = match.groups()
        if key.endswith("mode") and value not in _REGULAR_FILE_MODES:
            edit.unsupported = "a symlink or submodule"
        if key in ("new mode", "new file mode"):
            edit.executable = value == "100755"
        if key == "new file mode":
            edit.old_name = None
        elif key == "deleted file mode":
            edit.new_name = None
        elif key.endswith(" from"):
            edit.old_name = f"a/{_unquote(_checked_length(value, 1))}"
            edit.renames, edit.copies = key == "rename from", key == "copy from"
        elif key.endswith(" to"):
            edit.new_name = f"b/{_unquote(_checked_length(value, 1))}"
        index += 1
    return edit, index


def _git_names(names: str) -> tuple[str, str]:
    """Split `a/NAME b/NAME`. The halves are equally long unless rename lines follow."""
    names = _checked_length(names, 2).strip()
    middle = len(names) // 2
    return _unquote(names[:middle]), _unquote(names[middle + 1 :])


def _name(header_line: str) -> str | None:
    name = _unquote(_TIMESTAMP.sub("", _checked_length(header_line[4:], 1)).strip())
    return None if name in ("/dev/null", "nul") else name


def _checked_length(names: str, count: int) -> str:
    if len(names) > count * MAX_NAME_LENGTH:
        raise refusal(f"a file's name is over {MAX_NAME_LENGTH:,} characters long", REGENERATE)
    return names


def _unquote(name: str) -> str:
    """Undo git's C-style quoting, and turn Windows separators round."""
    if re.fullmatch(_QUOTED, name):
        name = decode(codecs.decode(encode(name[1:-1]), "unicode_escape").encode("latin-1"))
    return name.replace("\\", "/")
