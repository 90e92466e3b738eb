"""`add` takes and refuses the same forms of diff as `apply`, with the same result."""

import pytest

from tests.install.forms import OPERATIONS, PARTLY_UPSTREAM, REFUSED, SAME_AS_CLEAN
from tests.install.sites import FIXED_CORE, fingerprint
from tests.kit.builders import write_files

FIXED = {"vllm/core.py": FIXED_CORE}
TAKEN = {
    **{name: (diff, FIXED) for name, diff in SAME_AS_CLEAN.items()},
    **{f"upstream {name}": (diff, FIXED) for name, (diff, _) in PARTLY_UPSTREAM.items()},
    **OPERATIONS,
}


@pytest.fixture
def add(graft, tmp_path):
    return lambda diff: graft("add", write_files(tmp_path, {"fix.patch": diff}) / "fix.patch")


@pytest.mark.parametrize(("diff", "files"), TAKEN.values(), ids=TAKEN)
def test_is_taken(bench, add, diff, files):
    assert add(diff).code == 0
    bench.apply()
    assert {p: bench.read(p) if (bench.site / p).exists() else None for p in files} == files


@pytest.mark.parametrize(("diff", "cause"), REFUSED.values(), ids=REFUSED)
def test_is_refused_with_the_cause(bench, add, diff, cause):
    before = fingerprint(bench.kit)
    refused = add(diff)
    assert (refused.code, fingerprint(bench.kit)) == (1, before)
    assert cause in refused.err
