"""`graft status --url` against answers that a healthy vLLM does not give, and its table."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from vllm_graft.cli import main

DIGEST = "sha256:" + "ab" * 32
PROCESS = {"engine": None, "rank": None, "host": "node", "pid": 7, "digest": DIGEST, "kernels": []}
KERNELS = [
    {"kernel": "the MoE kernel", "in_use": True, "detail": "in 40 layers"},
    {"kernel": "the norm kernel", "in_use": False, "detail": "\x1b[2Jwhy"},
]
STATUS = {
    "digest": DIGEST,
    "release": "0.35.0",
    "changes": [],
    "processes": [
        PROCESS | {"role": "front end"},
        PROCESS | {"role": "worker", "engine": 1, "rank": 3, "kernels": KERNELS},
    ],
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        code, body = self.server.answer
        self.send_response(code)
        if code == 307:
            self.send_header("Location", "/elsewhere")
        self.end_headers()
        self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.paths, server.answer = [], (200, STATUS)
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_the_table(server, capsys):
    assert main(["status", "--url", server.url]) == 0
    assert capsys.readouterr().out.splitlines()[1:] == [
        "  front end                sha256:abababababab  node, pid 7",
        "  worker    dp 1  rank 3   sha256:abababababab  node, pid 7",
        "              the MoE kernel runs in 40 layers",
        r"              stock code runs for the norm kernel: \x1b[2Jwhy",
        f"Every process runs kit {DIGEST} (1 worker)",
    ]


def test_a_stacks_changes_are_listed_by_kit(server, capsys):
    kits = [{"name": name, "changes": ["patches/a.patch"]} for name in ("@shipped", "mine")]
    neighbours = [{"name": "triton", "version": "3.6.0"}]
    server.answer = (200, STATUS | {"kits": kits, "neighbours": neighbours})
    assert main(["status", "--url", server.url]) == 0
    assert capsys.readouterr().out.splitlines()[1:4] == [
        "triton 3.6.0 is patched too",
        "  change    @shipped: patches/a.patch",
        "  change    mine: patches/a.patch",
    ]


@pytest.mark.parametrize("suffix", ["", "/", "/v1", "/v1/", "/v1/graft"])
def test_any_usual_form_of_the_address(server, suffix):
    assert main(["status", "--url", f"{server.url}/root{suffix}"]) == 0
    assert server.paths == ["/root/v1/graft"]


def test_a_server_with_another_kit_than_the_one_named_fails(server, tmp_path, capsys):
    (tmp_path / "patches").mkdir()
    assert main(["status", "--url", server.url, "--kit", str(tmp_path), "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert report["digest"] == DIGEST != report["kit_digest"]


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ((404, b""), "runs no kit"),
        ((503, {"error": "an engine has died"}), "503: an engine has died"),
        ((502, b"<html>"), "502: Bad Gateway"),
        ((307, b""), "a redirect to /elsewhere"),
        ((200, b"<html>"), "did not answer with a kit's status"),
        ((200, STATUS | {"processes": [PROCESS]}), "did not answer with a kit's status"),
        ((200, STATUS | {"processes": []}), "did not answer with a kit's status"),
    ],
)
def test_another_answer_is_explained(server, capsys, answer, cause):
    server.answer = answer
    assert main(["status", "--url", server.url]) == 1
    assert cause in capsys.readouterr().err
    assert len(server.paths) == 1


def test_a_server_that_has_stopped(server, capsys):
    server.shutdown()
    server.server_close()
    assert main(["status", "--url", server.url]) == 1
    assert f"cannot reach {server.url}/v1/graft" in capsys.readouterr().err


@pytest.mark.parametrize(
    "arguments",
    [
        "--url=",
        "--url=127.0.0.1:{port}",
        "--url=ftp://127.0.0.1:{port}",
        "--url=http://127.0.0.1:port",
        "--url=http://user:secret@127.0.0.1:{port}",
        "--url=http://127.0.0.1:{port} --site=.",
    ],
)
def test_bad_usage_asks_nothing(server, capsys, arguments):
    assert main(["status", *arguments.format(port=server.server_port).split()]) == 2
    assert "secret" not in capsys.readouterr().err
    assert server.paths == []
