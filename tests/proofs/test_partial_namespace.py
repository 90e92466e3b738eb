"""EngineArgs.from_cli_args on a namespace that lacks fields."""

import argparse

import pytest

from tests.proofs.model_configs import write_config

pytestmark = [pytest.mark.vllm, pytest.mark.fixed_upstream]


@pytest.mark.parametrize("name", ["EngineArgs", "AsyncEngineArgs"])
def test_a_missing_field_takes_its_default(name, tmp_path):
    import vllm

    args_class, model = getattr(vllm, name), write_config(tmp_path, experts=0)
    namespace = argparse.Namespace(model=model, max_num_seqs=3, launchers_own_option=True)
    try:
        arguments = args_class.from_cli_args(namespace)
    except AttributeError as error:
        assert error.obj is not namespace, f"from_cli_args requires the field {error.name}"
        raise
    assert arguments == args_class(model=model, max_num_seqs=3)
