"""The image's health check."""

import http.server
import sys
import threading

import pytest

from tests.stage.checkout import run
from vllm_graft.stage.health import VARIABLE, health_url


@pytest.mark.parametrize(
    ("command", "url"),
    [
        ("vllm serve model", "http://127.0.0.1:8000/health"),
        ("docker-init -- vllm serve m --host 0.0.0.0 --port 81", "http://127.0.0.1:81/health"),
        ("vllm serve m --port=81 --host=:: --port=82", "http://[::1]:82/health"),
        ("vllm serve m --host node --ssl_certfile c.pem", "https://node:8000/health"),
        ("vllm serve m --data-parallel-rpc-port 81", "http://127.0.0.1:8000/health"),
        ("vllm serve m --headless", None),
    ],
)
def test_the_address_comes_from_the_command_line(command, url):
    assert health_url(command.split()) == url


def check(url):
    return run(sys.executable, "-m", "vllm_graft.stage.health", **{VARIABLE: url})


def test_only_a_server_that_answers_well_is_healthy():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(int(self.path[1:]))
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        well, ill = check(f"{url}/200"), check(f"{url}/503")
        server.shutdown()
    gone = check(f"{url}/200")
    assert (well.returncode, ill.returncode, gone.returncode) == (0, 1, 1)
    assert "503" in ill.stdout
    assert "refused" in gone.stdout
