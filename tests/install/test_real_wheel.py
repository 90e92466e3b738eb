"""Our own kit on a copy of the real wheel."""

import pytest

from tests.install.sites import copy_real_wheel, fingerprint, untrue_rows
from vllm_graft import install as engine
from vllm_graft.kit import kit_digest, read_kit, shipped_kit

pytestmark = pytest.mark.vllm


def test_apply_then_revert_gives_back_every_byte(tmp_path):
    site = copy_real_wheel(tmp_path)
    install, kit = engine.install_at(site), read_kit(shipped_kit())
    stock = fingerprint(site)

    plan = engine.apply(install, kit, pytest.fail).plan
    assert plan.digest == kit_digest(kit.root, install.version)
    assert [change.notes for change in plan.changes] == [[]] * len(kit.changes_for(install.release))
    assert engine.status(install, kit, pytest.fail).state == "applied"
    assert untrue_rows(site, among=plan.files) == set()
    assert not engine.apply(install, kit, pytest.fail).changed

    assert engine.revert(install, pytest.fail).changed
    assert fingerprint(site) == stock
