"""A small vLLM in two releases, and a web server for the tests that download."""

import threading
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.install.sites import CORE, STOCK, write_wheel
from tests.kit.builders import unified
from vllm_graft import install as engine
from vllm_graft.kit import read_kit

NEW = "1.3.0"
MODEL = "vllm/config/model.py"


def core(*steps: int, to: str = "0") -> str:
    """vllm/core.py with `to` appended to what these steps return."""
    text = CORE
    for step in steps:
        text = text.replace(f"return {step}\n", f"return {step}{to}\n")
    return text


def fix(*steps: int) -> str:
    return unified("vllm/core.py", CORE, core(*steps))


def files_with(changed: dict[str, str | None]) -> dict[str, str]:
    return {path: text for path, text in (STOCK | changed).items() if text is not None}


def build_wheel(folder: Path, version: str, changed: dict[str, str | None], more: str = "") -> Path:
    info = f"vllm-{version}.dist-info"
    metadata = {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: vllm\nVersion: {version}\n{more}",
        f"{info}/WHEEL": "Wheel-Version: 1.0\n",
    }
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"vllm-{version}-cp38-abi3-manylinux_2_35_x86_64.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for name, text in (files_with(changed) | metadata).items():
            wheel.writestr(name, text)
    return path


def applied(kit: Path, site: Path, version: str, changed: dict[str, str | None]) -> Path:
    """A new install of that release, with the kit in it."""
    write_wheel(site, version, files_with(changed))
    engine.apply(engine.install_at(site), read_kit(kit), print)
    return site


@contextmanager
def serving(answer) -> Iterator[str]:
    """A server on loopback. `answer(path, headers)` gives a status, headers and a body."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = answer(self.path, self.headers)
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
