"""`make push`, to a real registry on loopback, from an image store of the test's own."""

import json
import shutil
import socket
import subprocess
import tarfile
import time
import urllib.request

import pytest

from tests.kit.builders import write_files
from tests.stage.checkout import VERSION, run
from vllm_graft.stage.targets import images

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (shutil.which("podman") and shutil.which("docker-registry")),
        reason="needs podman and docker-registry",
    ),
]


@pytest.fixture
def registry(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        host, port = listener.getsockname()
    config = {
        "version": 0.1,
        "storage": {"filesystem": {"rootdirectory": str(tmp_path / "registry")}},
        "http": {"addr": f"{host}:{port}"},
    }
    write_files(tmp_path, {"registry.yml": json.dumps(config)})
    with subprocess.Popen(["docker-registry", "serve", tmp_path / "registry.yml"]) as process:
        try:
            while process.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex((host, port)) == 0:
                        break
                time.sleep(0.1)
            yield f"{host}:{port}"
        finally:
            process.terminate()


def test_every_tag_arrives(registry, tmp_path, tmp_path_factory):
    store = tmp_path_factory.mktemp("s")  # podman limits the length of runroot.
    storage = f'[storage]\ndriver = "vfs"\ngraphroot = "{store}/graph"\nrunroot = "{store}/r"\n'
    write_files(tmp_path, {"storage.conf": storage})
    own_store = {"CONTAINERS_STORAGE_CONF": str(tmp_path / "storage.conf")}
    with tarfile.open(tmp_path / "layer.tar", "w") as layer:
        layer.add(tmp_path / "storage.conf", "file")
    tags = [f"{VERSION}-vllm{release}-{name}" for name, release in images("cpu")]
    for tag in tags:
        result = run("podman", "import", tmp_path / "layer.tar", f"vllm-graft:{tag}", **own_store)
        assert result.returncode == 0, result.stdout

    options = [f"REGISTRY={registry}/team/", "TARGET=cpu", "ARGS=--tls-verify=false"]
    result = run("make", "push", "ENGINE=podman", *options, **own_store)
    assert result.returncode == 0, result.stdout
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{registry}/v2/team/vllm-graft/tags/list") as response:
        assert sorted(json.load(response)["tags"]) == sorted(tags)
