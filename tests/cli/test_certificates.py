"""A server with a certificate of its own making."""

import shutil
import socketserver
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from vllm_graft.cli import main
from vllm_graft.http_client import OwnServer, request


@pytest.fixture
def identity(tmp_path):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = (
        "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=t -addext subjectAltName=IP:127.0.0.1"
    )
    files = ["-keyout", key, "-out", certificate]
    subprocess.run([*command.split(), *files], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    return context, certificate


@pytest.fixture
def self_signed(identity):
    context, certificate = identity
    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"https://127.0.0.1:{server.server_port}", certificate
        server.shutdown()


def test_the_hint_names_the_variable_that_helps(self_signed, monkeypatch, capsys):
    url, certificate = self_signed
    assert main(["status", "--url", url]) == 1
    said = capsys.readouterr().err
    assert ("certificate is not trusted" in said, "SSL_CERT_FILE" in said) == (True, True)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    main(["status", "--url", url])
    assert "answered 501" in capsys.readouterr().err


def test_the_containers_own_server_needs_no_trusted_certificate(self_signed):
    assert request(self_signed[0], {}, 2**20, own=OwnServer(10)).status == 501


def test_it_may_speak_tls_on_a_socket_file(identity, tmp_path, monkeypatch):
    class Silent(BaseHTTPRequestHandler):
        def log_message(self, *_):
            pass

    monkeypatch.chdir(tmp_path)
    with socketserver.UnixStreamServer("my.sock", Silent) as server:
        server.socket = identity[0].wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.handle_request, daemon=True).start()
        assert request("https://localhost/", {}, 2**20, own=OwnServer(10, "my.sock")).status == 501
