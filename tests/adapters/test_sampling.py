import pytest

pytestmark = pytest.mark.vllm


def test_moved_settings_follow_each_new_request(decoder, monkeypatch):
    import torch
    from vllm import SamplingParams
    from vllm.v1.worker.gpu import buffer_utils
    from vllm.v1.worker.gpu.sample.sampler import Sampler
    from vllm.v1.worker.gpu.states import RequestState

    from vllm_graft.adapters.sampling import move_settings

    monkeypatch.setattr(buffer_utils, "is_uva_available", lambda: False)  # That needs a GPU.
    cpu = torch.device("cpu")
    sampler = Sampler(decoder.config, 2, 64, cpu, RequestState(2, 16, 16, 0, 64, cpu))
    move_settings(sampler, cpu)
    states = sampler.sampling_states
    moved = states.temperature.gpu, states.seeds.gpu, sampler.penalties_state.repetition_penalty.gpu
    for row, temperature in enumerate((0.5, 2.0)):
        sampler.add_request(row, SamplingParams(temperature=temperature, seed=7 + row))
        sampler.apply_staged_writes()
    assert states.temperature.gpu is moved[0]
    assert [values.tolist() for values in moved] == [[0.5, 2.0], [7, 8], [1.0, 1.0]]
