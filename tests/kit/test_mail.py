"""Patches as mail programs send them."""

import base64
from email.message import EmailMessage

import pytest

from tests.kit.builders import unified
from vllm_graft.kit.diff import parse_diff

DIFF = unified("vllm/x.py", "a = 1\n", "é = 2\n")


def contents(mail):
    return [(edit.name, [hunk.new for hunk in edit.hunks]) for edit in parse_diff(mail)]


@pytest.mark.parametrize("encoding", ["base64", "quoted-printable"])
def test_a_patch_may_be_an_attachment(encoding):
    mail = EmailMessage()
    mail["Subject"] = "[PATCH] Rename it"
    mail.set_content("See the attachment.")
    mail.add_attachment(DIFF, subtype="x-patch", cte=encoding, filename="fix.patch")
    assert contents(mail.as_bytes()) == contents(DIFF.encode())


@pytest.mark.parametrize("padding", ["", "\n", "\n\n"])
def test_a_comment_above_and_a_lists_footer_below_do_no_harm(padding):
    body = base64.encodebytes((DIFF + padding).encode()).decode()
    mail = f"# Ours\nContent-Transfer-Encoding: base64\n\n{body}\n____\nThe list's footers\n"
    assert contents(mail.encode()) == contents(DIFF.encode())
