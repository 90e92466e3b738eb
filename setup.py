"""The part of the build that pyproject.toml cannot express: shipping the repository's kit."""

import shutil
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithKit(build_py):
    def run(self) -> None:
        if self.editable_mode:
            return
        package = Path(self.build_lib, "vllm_graft")
        # setuptools only ever adds to build/, so a deleted diff would live on in the next wheel.
        if package.exists():
            shutil.rmtree(package)
        super().run()
        kit = package / "shipped_kit"
        kit.mkdir()
        for part in map(Path, ("vendor_overrides", "patches", "graft.lock")):
            if part.is_dir():
                shutil.copytree(part, kit / part, ignore=shutil.ignore_patterns("__pycache__"))
            elif part.exists():
                shutil.copy(part, kit)


setup(cmdclass={"build_py": BuildWithKit})
