"""Runs an image as `docker run --user 2000:0 --read-only --tmpfs /tmp --network none` would.

It uses namespaces directly, because podman builds on machines where it cannot start a container.
"""

import contextlib
import json
import subprocess
from pathlib import Path

from tests.stage.checkout import run

_START = """
root=$1 model=$2; shift 2
ip link set lo up
mount --bind "$root" "$root"
mount -o remount,bind,ro "$root"
mount -t proc proc "$root/proc"
mount -t sysfs -o ro sysfs "$root/sys"
mount --rbind /dev "$root/dev"
mount -t tmpfs tmpfs "$root/dev/shm"
mount -t tmpfs tmpfs "$root/tmp"
mount --bind -o ro "$model" "$root/mnt"
exec "$@"
"""


def podman(*arguments) -> str:
    result = run("podman", *arguments)
    assert result.returncode == 0, result.stdout
    return result.stdout.strip()


def inspect(image: str) -> dict:
    return json.loads(podman("image", "inspect", image))[0]


@contextlib.contextmanager
def container(image: str, arguments: list[str], model: Path, variables: dict[str, str], log: Path):
    """Starts the entry point, with `model` at /mnt. Yields it, and a way to run more beside it."""
    config = inspect(image)["Config"]
    name = run("buildah", "from", "--pull=never", image).stdout.strip()
    try:
        root = run("buildah", "mount", name).stdout.strip()
        environment = [*config["Env"], *map("=".join, variables.items())]
        enter = ["chroot", "--userspec=2000:0", root, "/usr/bin/env", "-i", *environment]
        isolate = ["unshare", "--mount", "--net", "--pid", "--fork", "--kill-child"]
        start = [*isolate, "sh", "-ec", _START, "sh", root, model, *enter]
        with log.open("w") as output:
            process = subprocess.Popen(
                [*start, *config["Entrypoint"], *arguments], stdout=output, stderr=output
            )
        spaces = {"mount": "mnt", "net": "net", "pid": "pid_for_children"}
        join = [f"--{option}=/proc/{process.pid}/ns/{file}" for option, file in spaces.items()]
        try:
            yield process, lambda *command: run("nsenter", *join, *enter, *command)
        finally:
            process.kill()
            process.wait()
    finally:
        run("buildah", "rm", name)
