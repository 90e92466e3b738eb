"""Reads the DEP-3-style fields that open a change."""

import re
import textwrap
from collections.abc import Iterable
from itertools import takewhile

from vllm_graft.kit.model import Header
from vllm_graft.kit.ranges import parse_ranges
from vllm_graft.kit.text import decode, without_comment

_FIELD = re.compile(r"\s*([A-Za-z][\w-]*)\s*:(.*)")
_FIRST_FILE = re.compile(r"(^|[\r\n])(diff --git |\+\+\+ )")
_COMMENT_MARK = re.compile(r"^# ?")
_OPEN_SENTENCE = re.compile(r"\w [\w'`-]*[a-z][,:]?$")
_MAIL_TAG = re.compile(r"^\[PATCH[^]]*\]\s*")
# A repeat adds to these. Any other field keeps its first value.
_LISTS = ("depends", "proof", "releases")
# Other words in a Depends field are prose, such as the name of another diff.
_SYMBOL = re.compile(r"vllm(\.\w+)+|\w+(\.\w+)*:[A-Za-z_]\w*(\.\w+)*")


def override_header(content: bytes) -> Header:
    """The fields in a module's leading comment block."""
    lines = decode(content).splitlines()
    return _header(takewhile(lambda line: line.strip()[:1] in "#", lines))


def diff_header(content: bytes) -> Header:
    """The fields in the text before a diff's first file."""
    text = decode(content)
    first_file = _FIRST_FILE.search(text)
    return _header(text[: first_file.start() if first_file else None].splitlines())


def _header(lines: Iterable[str]) -> Header:
    fields = _fields(lines)

    def value(name: str) -> str:
        return "\n".join(filter(None, map(without_comment, fields.get(name, "").split("\n"))))

    subject = _MAIL_TAG.sub("", fields.get("subject", "").replace("\n", " "))
    return Header(
        description=fields.get("description", subject),
        kind=value("kind").lower(),
        upstream=fields.get("upstream", "").replace("\n", " "),
        proof=value("proof"),
        releases=parse_ranges(value("releases")),
        displaces=value("displaces"),
        depends=tuple(filter(_SYMBOL.fullmatch, re.split(r"[\s,;`]+", value("depends")))),
    )


def _fields(lines: Iterable[str]) -> dict[str, str]:
    """Fields may be in comments. Among fields that are not, a comment is passed over.

    A word in lower case that goes on with the sentence of the line above is prose.
    """
    occurrences: dict[str, list[list[str]]] = {}
    current: list[str] | None = None
    in_comment, depth, is_mid_sentence = False, 0, False
    for raw in lines:
        line, marks = _COMMENT_MARK.subn("", raw.rstrip())
        indent = len(line) - len(line.lstrip())
        if current is not None and indent > depth and bool(marks) == in_comment:
            current.append("" if line.strip() == "." else line)
        elif (field := _FIELD.fullmatch(line)) and not (is_mid_sentence and field[1].islower()):
            current, in_comment, depth = [field[2].strip()], bool(marks), indent
            occurrences.setdefault(field[1].lower(), []).append(current)
        elif in_comment or not marks:
            current = None
        is_mid_sentence = current is None and _OPEN_SENTENCE.search(line) is not None
    return {
        name: "\n".join(map(_unfolded, found if name in _LISTS else found[:1]))
        for name, found in occurrences.items()
    }


def _unfolded(lines: list[str]) -> str:
    first, *rest = lines
    return "\n".join([first, textwrap.dedent("\n".join(rest))]).strip()
