"""The manual's links lead somewhere, and what it lists is what the code has."""

import ast
import re
from pathlib import Path

import pytest

from scripts import hook_table

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# The test image leaves out the workflows.
UNSHIPPED = () if (ROOT / ".github").exists() else ("../.github/",)


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text())


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    for link in re.findall(r"\]\(([^)]+)\)", prose(page)):
        if not link.startswith(("http://", "https://", *UNSHIPPED)):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                yield link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    assert not list(broken_links(page))


def test_a_missing_file_and_a_missing_heading_are_found(tmp_path):
    (page := tmp_path / "a.md").write_text(
        "## On `v0.1`\n```\n# Code\n```\n[a](#on-v01) [b](a.md#code) [c](b.md)\n"
    )
    assert list(broken_links(page)) == ["a.md#code", "b.md"]


def test_the_readme_lists_every_page():
    listed = re.findall(r"(?m)^\| \[.*?\]\((docs/.*?)\)", PAGES[0].read_text())
    assert {ROOT / name for name in listed} == set(PAGES[1:])


def test_the_pages_that_other_files_name_exist():
    patterns = ("Dockerfile", "Makefile", "deploy/*", "examples/*", ".github/**/*.yml")
    patterns += ("scripts/**/*.sh", "scripts/**/*.txt", "scripts/**/*.py", "src/**/*.py")
    for file in (file for pattern in patterns for file in ROOT.glob(pattern)):
        for name in re.findall(r"\bdocs/[\w.-]+\.md", file.read_text()):
            assert (ROOT / name).exists(), f"{file} names {name}"


def test_the_hook_tables_are_current_and_list_every_file_that_wraps():
    page = hook_table.PAGE.read_text()
    assert page == hook_table.with_hooks(page), "run `make docs`"
    for file in ROOT.glob("src/vllm_graft/**/*.py"):
        if "wraps=" in (text := file.read_text()) and file.name != "seam.py":
            calls = (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.keyword))
            if any(keyword.arg == "wraps" for keyword in calls):
                assert f"(../{file.relative_to(ROOT)})" in page
