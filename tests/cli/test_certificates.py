"""A server with a certificate of its own making."""

import shutil
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from vllm_graft.cli import main


@pytest.fixture
def self_signed(tmp_path):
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
