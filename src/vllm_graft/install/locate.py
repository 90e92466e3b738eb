"""Finds the vLLM that an interpreter would serve from, without importing it."""

import json
import os
import re
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from vllm_graft.errors import Problem, UsageError, refusal
from vllm_graft.kit.releases import release_of
from vllm_graft.runtime.layout import STATE_FILE

# The current folder is left out, as it is for the `vllm` command.
_PROBE = """
import sys
sys.path[:] = [entry for entry in sys.path if entry]
import importlib.util, json
spec = importlib.util.find_spec("vllm")
print("\\n" + json.dumps({"origin": spec and spec.origin, "path": sys.path}))
"""
# Installers start a script with sh if the interpreter's path is long or has a space.
_INTERPRETER = re.compile(r"""#!(?:/bin/sh\n'''exec' ['"]?)?(/[^\n'"]*/python[\d.]*)\b""")
_METADATA_VERSION = re.compile(r"^Version: *(\S+)", re.MULTILINE)
_MODULE_VERSION = re.compile(r"""^__version__ = (?:version = )?['"]([^'"]+)""", re.MULTILINE)


@dataclass(frozen=True)
class Install:
    """`site` holds `vllm/`, and `record` is the path of its RECORD there, if it has one.

    `other_copies` are folders with another `vllm/` that the same interpreter can reach.
    """

    site: Path
    version: str
    record: str | None
    other_copies: tuple[Path, ...] = ()

    @property
    def release(self) -> str:
        return release_of(self.version)


def find_install(python: str = sys.executable) -> Install:
    """The vLLM that `python` imports."""
    origin, search_path = _probe(python)
    if not origin:
        serving = _serving_python(python)
        hint = "pass --python with the interpreter that runs vLLM, or --site with its site-packages"
        if serving:
            hint = f"pass --python {serving}, which runs the vllm command"
        raise refusal(f"vLLM is not installed for {python}", hint)
    site = Path(origin).parents[1].resolve()
    if not _dist_infos(site) and not (site / STATE_FILE).exists():
        raise refusal(
            f"{python} imports vLLM from {site}, which is a source tree or an editable install",
            f"install a vLLM wheel, or pass --site {site} to patch that folder all the same",
        )
    folders = dict.fromkeys(Path(entry).resolve() for entry in (*search_path, "."))
    others = tuple(folder for folder in folders if folder != site and _holds_vllm(folder))
    return install_at(site, others)


def rival_python(install: Install) -> str | None:
    """The interpreter of the `vllm` command on PATH, if that would serve another install."""
    serving = _serving_python(sys.executable)
    try:
        origin = serving and _probe(serving)[0]
    except UsageError:
        return None
    return serving if origin and Path(origin).parents[1].resolve() != install.site else None


def _serving_python(python: str) -> str | None:
    """The interpreter that the `vllm` command names, unless it is in `python`'s environment."""
    command = shutil.which("vllm")
    if command is None or not os.access(command, os.R_OK):
        return None
    with open(command, "rb") as script:
        found = _INTERPRETER.match(os.fsdecode(script.read(1024)))
    return found[1] if found and os.path.dirname(found[1]) != os.path.dirname(python) else None


def _probe(python: str) -> tuple[str | None, list[str]]:
    """Where `python` finds vLLM's `__init__.py`, and its search path."""
    import subprocess  # Here, because it is slow to import and --site needs none.

    try:
        probe = subprocess.run([python, "-c", _PROBE], capture_output=True, check=True, timeout=60)
        found = json.loads(probe.stdout.splitlines()[-1])
        return found["origin"], found["path"]
    except (OSError, subprocess.SubprocessError, ValueError, LookupError, TypeError):
        hint = "pass --python with the interpreter that runs vLLM"
        raise UsageError(Problem(f"cannot run {python} as Python", hint)) from None


def install_at(site: Path, other_copies: tuple[Path, ...] = ()) -> Install:
    """The vLLM in `site`."""
    site = site.resolve()
    if not _holds_vllm(site):
        folder = site.parent if _holds_vllm(site.parent) else "the folder that holds vllm/"
        raise UsageError(Problem(f"there is no vllm package in {site}", f"pass --site {folder}"))
    versions = {info: _search(info / "METADATA", _METADATA_VERSION) for info in _dist_infos(site)}
    module_version = _search(site / "vllm/_version.py", _MODULE_VERSION)
    if len(versions) > 1:
        versions = {info: found for info, found in versions.items() if found == module_version}
        if len(versions) != 1:
            raise refusal(
                f"{site} has the metadata of several vLLM versions",
                "delete the vllm-*.dist-info folders that are out of date, then run `graft status`",
            )
    dist_info, version = next(iter(versions.items()), (None, None))
    version = version or module_version
    if version is None:
        raise refusal(
            f"cannot tell the version of vLLM in {site}",
            "pass --site with a folder that also holds vllm-VERSION.dist-info",
        )
    record = f"{dist_info.name}/RECORD" if dist_info and (dist_info / "RECORD").exists() else None
    return Install(site, version, record, other_copies)


def _holds_vllm(folder: Path) -> bool:
    return (folder / "vllm/__init__.py").is_file()


def _dist_infos(site: Path) -> list[Path]:
    return sorted(site.glob("vllm-*.dist-info"))


def _search(path: Path, pattern: re.Pattern[str]) -> str | None:
    match = pattern.search(path.read_text("utf-8", "replace")) if path.is_file() else None
    return match[1] if match else None
