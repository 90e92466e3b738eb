"""The image's health check."""

import http.server
import socketserver
import subprocess
import sys
import threading

import pytest

from tests.stage.checkout import run
from vllm_graft.stage.health import VARIABLE, health_url, url_of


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


@pytest.mark.parametrize(
    ("config", "more", "url"),
    [
        ("port: 81\nhost: '::'", "", "http://[::1]:81/health"),
        ("\ufeffport: 81\r\nssl_certfile: c.pem\r\n", "--port 82", "https://127.0.0.1:82/health"),
        ("uds: /run/a b.sock\nheadless: false", "", "http+unix://%2Frun%2Fa%20b.sock/health"),
        ("headless: true", "", None),
    ],
)
def test_a_config_file_gives_what_the_command_line_does_not(tmp_path, config, more, url):
    (tmp_path / "c.yaml").write_text(config)
    assert health_url(f"vllm serve m {more} --config c.yaml".split(), tmp_path) == url


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200 if self.path == "/health" else int(self.path[1:]))
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.mark.parametrize(
    "words", [["serve", "m", "--config", "my config.yaml"], ["vllm serve m --uds 'my.sock'"]]
)
def test_a_running_commands_socket_is_found_from_its_own_folder(tmp_path, monkeypatch, words):
    (tmp_path / "my config.yaml").write_text("uds: my.sock")
    monkeypatch.chdir(tmp_path)  # A socket's path is limited to about 100 bytes.
    command = ["sh", "-c", "echo started; read line", *words]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        url = url_of(process.pid)
        assert check(url).returncode == 1
        with socketserver.UnixStreamServer("my.sock", Handler) as server:
            threading.Thread(target=server.handle_request, daemon=True).start()
            result = check(url)
    assert result.returncode == 0, result.stdout


def check(url):
    return run(sys.executable, "-m", "vllm_graft.stage.health", **{VARIABLE: url})


def test_only_a_server_that_answers_well_is_healthy():
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        well, ill = check(f"{url}/200"), check(f"{url}/503")
        server.shutdown()
    gone = check(f"{url}/200")
    assert (well.returncode, ill.returncode, gone.returncode) == (0, 1, 1)
    assert "503" in ill.stdout
    assert "refused" in gone.stdout
