import pytest


@pytest.fixture
def poisoned_device():
    """Seeds torch and makes tensors on the device. Uninitialised ones, vLLM's too, hold NaN."""
    import torch

    from tests.proofs.support import DEVICE

    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True, warn_only=True)
    with torch.device(DEVICE):
        yield
    torch.use_deterministic_algorithms(False)
