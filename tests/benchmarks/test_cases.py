"""The single kernels' cases still fit vLLM's layers and our adapters. The kernels are emulated."""

import pytest

from tests.adapters.conftest import decoder  # noqa: F401
from tests.adapters.test_layers import bind  # noqa: F401

pytestmark = pytest.mark.vllm


def test_each_case_runs_our_kernel_beside_its_reference(decoder, bind):  # noqa: F811
    """Stock's side of a case needs a GPU."""
    import torch
    from vllm.forward_context import set_forward_context

    from scripts.harness.cases import KINDS
    from scripts.harness.inputs import relative_error

    modules = dict(bind().named_modules(prefix="layer"))
    with torch.inference_mode(), set_forward_context({}, decoder.config):
        for kind, (suffix, make_case) in KINDS.items():
            (layer,) = (module for name, module in modules.items() if name.endswith(suffix))
            case = make_case(layer, 2)
            reference = case.reference()
            assert relative_error(case.ours(), reference) < 0.01, kind
