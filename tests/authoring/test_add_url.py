"""`graft add` with an address, against a server that answers as GitHub's REST API documents."""

import json
import os
import pty
import subprocess
import sys

import pytest

from tests.authoring.upgrades import serving
from tests.install.sites import FIX, FIXED_CORE, fingerprint
from tests.kit.builders import unified
from vllm_graft.authoring import web
from vllm_graft.authoring.github import page_at
from vllm_graft.kit import read_kit

HEAD = "c0ffee" + "0" * 34
PULL = "/api/v3/repos/acme/vllm/pulls/7"
DIFF = (FIX + unified("tests/test_core.py", None, "def test(): ...\n")).encode()


def message(status, text, **headers):
    named = {name.replace("_", "-"): value for name, value in headers.items()}
    return status, named, json.dumps({"message": text}).encode()


class GitHub:
    """`replies` come before the pull request's own, by path or by path and media type."""

    def __init__(self):
        self.url, self.title = "", "[Bugfix][Core] Fix step five"
        self.replies, self.tokens = {}, []

    def __call__(self, path, headers):
        self.tokens.append(headers["Authorization"])
        if reply := self.replies.get((path, headers["Accept"])) or self.replies.get(path):
            return reply
        if path != PULL:
            return message(404, "Not Found")
        if headers["Accept"] == "application/vnd.github.diff":
            return 200, {}, DIFF
        facts = {"title": self.title, "head": {"sha": HEAD}, "html_url": self.pull}
        return 200, {}, json.dumps(facts).encode()

    @property
    def pull(self):
        return f"{self.url}/acme/vllm/pull/7"


@pytest.fixture
def github(graft, monkeypatch):
    hub = GitHub()
    with serving(hub) as hub.url:
        monkeypatch.setenv("GITHUB_SERVER_URL", hub.url)
        yield hub


@pytest.mark.parametrize("ending", ["", "/", "/files#diff-1", ".diff", ".patch?w=1"])
def test_a_pull_request_is_stored_so_that_no_build_fetches_it(bench, graft, github, ending):
    assert "skipped tests/test_core.py" in graft("add", github.pull + ending).out
    (diff,) = read_kit(bench.kit).diffs
    assert (diff.name, diff.header.summary) == ("patches/pr-7-fix-step-five.patch", github.title)
    assert f"Origin: {github.pull}, at {HEAD}\n" in diff.content.decode()
    bench.apply()
    assert (bench.read("vllm/core.py"), len(github.tokens)) == (FIXED_CORE, 2)


def test_a_commit(bench, graft, github):
    resource = f"/api/v3/repos/acme/vllm/commits/{HEAD}"
    facts = {"sha": HEAD, "commit": {"message": "Fix it\n\nAt length."}}
    github.replies[resource] = 200, {}, json.dumps(facts).encode()
    github.replies[resource, "application/vnd.github.diff"] = 200, {}, DIFF
    assert graft("add", f"{github.pull}/commits/{HEAD}").code == 0
    assert (bench.kit / "patches/commit-c0ffee0000-fix-it.patch").read_bytes().endswith(DIFF)


def test_github_com_maps_to_its_api(graft, monkeypatch):
    monkeypatch.setenv("GITHUB_TOKEN", "secret")
    page = page_at("https://www.github.com/vllm-project/vllm/pull/12.diff")
    assert page.resource == "https://api.github.com/repos/vllm-project/vllm/pulls/12"
    assert page.token == "secret"
    assert page_at("https://github.com.example/a/b/pull/12").token is None


def test_a_title_stays_text(bench, graft, github):
    github.title = "../x\nReleases: 9.9\n--- a/vllm/core.py\x1b[2J"
    assert graft("add", github.pull).code == 0
    (diff,) = read_kit(bench.kit).diffs
    assert (diff.name, diff.header.releases) == ("patches/pr-7-x-releases-9-9-a-vllm.patch", ())


@pytest.mark.parametrize("status", [301, 302, 307])
def test_a_renamed_repository_redirects_and_keeps_the_token(graft, github, monkeypatch, status):
    monkeypatch.setenv("GH_TOKEN", "secret")
    github.replies["/api/v3/repos/old/vllm/pulls/7"] = status, {"Location": PULL}, b""
    run = graft("add", f"{github.url}/old/vllm/pull/7", "--json")
    assert run.json["origin"].startswith(github.pull)
    assert github.tokens == ["Bearer secret"] * 4


def test_the_token_goes_to_no_other_server(graft, github, monkeypatch):
    monkeypatch.setenv("GH_TOKEN", "secret")
    other = GitHub()
    with serving(other) as other.url:
        github.replies[PULL] = 302, {"Location": other.url + PULL}, b""
        assert graft("add", github.pull).code == graft("add", other.pull).code == 0
    assert other.tokens == [None] * 4


def test_a_diff_too_large_for_the_api_comes_from_the_site(graft, github):
    github.replies[PULL, "application/vnd.github.diff"] = message(406, "the diff is too large")
    github.replies["/acme/vllm/pull/7.diff"] = 200, {}, DIFF
    assert graft("add", github.pull).code == 0


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (message(404, "Not Found"), "for a private repository, set GH_TOKEN"),
        (message(401, "Bad credentials"), "Bad credentials"),
        (message(403, "limit", x_ratelimit_remaining=0, x_ratelimit_reset=3661), "01:01:01 UTC"),
        (message(429, "slow down", retry_after=42), "wait 42 seconds"),
        (message(403, "You have exceeded a secondary rate limit"), "wait a minute"),
        (message(403, "Resource not accessible", x_ratelimit_remaining=9), "not accessible"),
        ((502, {}, b"<html>"), "answered 502"),
        ((200, {}, b"<html>Sign in"), "did not answer as GitHub's API does"),
        ((302, {"Location": PULL}, b""), "redirects more than"),
        ((302, {"Location": "ftp://127.0.0.1/x"}, b""), "not safe"),
        ((200, {"Content-Length": 9999}, DIFF), "the reply ended after"),
    ],
)
def test_a_failure_says_why_and_stores_nothing(bench, graft, github, reply, expected):
    before = fingerprint(bench.kit)
    github.replies[PULL] = reply
    run = graft("add", github.pull)
    assert (run.code, fingerprint(bench.kit)) == (1, before)
    assert expected in run.err
    assert "`graft add " in run.err.splitlines()[-1]


def test_a_plain_address_is_stored_without_its_query(bench, graft, github):
    github.replies["/my%20fix.diff?key=secret"] = 200, {}, DIFF
    run = graft("add", f"{github.url}/my%20fix.diff?key=secret")
    stored = (bench.kit / "patches/my-fix.diff").read_text()
    assert stored.startswith(f"Origin: {github.url}/my%20fix.diff, sha256:")
    assert "secret" not in stored + run.out + run.err


def test_a_reply_that_is_too_large_or_never_comes(graft, github, monkeypatch):
    monkeypatch.setattr(web, "MAX_BYTES", 10)
    assert "is larger than" in graft("add", github.pull).err
    with serving(github) as stopped:
        pass
    assert "cannot download" in graft("add", f"{stopped}/fix.diff").err


def test_progress_appears_only_on_a_terminal(bench, graft, github):
    assert "Downloading" not in graft("add", github.pull).err
    ours, theirs = pty.openpty()
    subprocess.run(
        [sys.executable, "-m", "vllm_graft", "add", github.pull, "--site", bench.site],
        cwd=bench.kit,
        stderr=theirs,
        env=os.environ | {"TERM": "xterm"},
        check=True,
    )
    assert b" kB" in os.read(ours, 4096)
    os.close(ours)
    os.close(theirs)
