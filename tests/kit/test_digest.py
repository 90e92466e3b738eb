"""What the digest covers, and what it does not."""

import pytest

from tests.kit.builders import write_files
from vllm_graft.kit import digest_of, kit_digest, read_kit

FILES = {
    "kit/patches/a.patch": "a",
    "kit/patches/b.patch": "b",
    "kit/vendor_overrides/vllm/a.py": "from vllm._graft.kernels import attach",
    "package/runtime/a.py": "a",
}


def digest(root, release="1.0") -> str:
    return digest_of(read_kit(root / "kit"), release, root / "package")


@pytest.mark.parametrize(
    ("path", "content", "covered"),
    [
        ("kit/patches/a.patch", "new", True),
        ("kit/patches/series", "b.patch\na.patch", True),
        ("kit/vendor_overrides/vllm/a.py", "new", True),
        ("package/runtime/a.py", "new", True),
        ("package/adapters/a.py", "new", True),
        ("package/kernels/moe/a.cu", "new", True),
        ("package/kernels/include/a.cuh", "new", True),
        ("package/kernels/tuned/a.json", "new", True),
        ("package/kernels/lib/target.json", "new", False),
        ("package/runtime/__pycache__/a.cpython-312.pyc", "new", False),
        ("package/cli/a.py", "new", False),
        ("kit/patches/README.md", "new", False),
        ("kit/patches/other.patch", "Releases: 2.0\n", False),
    ],
)
def test_changes_with_what_runs_and_nothing_else(tmp_path, path, content, covered):
    before = digest(write_files(tmp_path, FILES))
    assert (digest(write_files(tmp_path, {path: content})) != before) == covered


@pytest.mark.parametrize(
    ("override", "covered"),
    [
        ("A = 1", False),
        ("from vllm._graft import run_stock  # noqa\nrun_stock(globals())", False),
        ("from vllm._graft import run_stock, kernels", True),
        ("from vllm import _graft", True),
        ("import vllm_graft.kernels.moe", True),
    ],
)
def test_covers_our_kernels_only_for_a_kit_that_can_load_them(tmp_path, override, covered):
    before = digest(write_files(tmp_path, FILES | {"kit/vendor_overrides/vllm/a.py": override}))
    assert (digest(write_files(tmp_path, {"package/kernels/a.cu": "new"})) != before) == covered


def test_does_not_depend_on_where_the_kit_or_the_package_is(tmp_path):
    here, there = (write_files(tmp_path / name, FILES) for name in ("here", "there"))
    assert digest(here) == digest(there)


def test_covers_the_release_but_not_a_vendors_suffix(tmp_path):
    kit = write_files(tmp_path, FILES) / "kit"
    assert kit_digest(kit, "1.0") == kit_digest(kit, "1.0+cpu") != kit_digest(kit, "1.1")
