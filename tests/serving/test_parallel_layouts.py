"""Real servers on the CPU give the same log-probabilities however the model is split."""

import functools
import importlib.util
import json
import os
import re
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from scripts.harness.server import SMALL_SERVER, serve
from tests.proofs.support import cpu_only, torch
from tests.serving.expert_report import fingerprints

pytestmark = [pytest.mark.vllm(">=0.22.1"), pytest.mark.slow, cpu_only]

VOCABULARY, STEPS, FORCED_TOKEN = 512, 6, 77
PROMPTS = [list(range(40, 200, 7)), list(range(90, 10, -9))]
# Of the mean error over all log-probabilities. The last test shows what it tells apart.
TOLERANCE = 0.03

TP2, EP = "--tensor-parallel-size=2", "--enable-expert-parallel"
ONE_NODE_EACH = {
    "VLLM_CPU_SIM_MULTI_NUMA": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "auto",
    "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",
}
LAYOUTS = {
    "tp1": ([], {}),
    "dp2-ep": (["--data-parallel-size=2", EP], ONE_NODE_EACH),
    "tp2": ([TP2], {}),
    "tp2-ep-flag": ([TP2, EP], {}),
    "tp2-ep-variable": ([TP2], {"VLLM_ENABLE_EXPERT_PARALLEL": "1"}),
}
NEWEST = pytest.mark.vllm(">0.22.1")
# Each takes minutes, so 0.22.1 gets only the one that needs most of its changes.
WITH_EP = [
    pytest.param("dp2-ep", marks=NEWEST),
    pytest.param("tp2-ep-flag", marks=NEWEST),
    "tp2-ep-variable",
]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Wide experts weigh on the result. A decisive router gives little weight to its last choice,
    which rounding may swap for another expert."""
    if importlib.util.find_spec("vllm._C_AVX2") is None:
        pytest.skip("needs vLLM's CPU extension")
    from safetensors.torch import load_file, save_file

    from scripts.harness.tiny_model import build_tiny_model

    folder = build_tiny_model(tmp_path_factory.mktemp("model"), moe_intermediate_size=2048)
    weights = {
        name: weight * (8 if name.endswith("mlp.gate.weight") else 1)
        for name, weight in load_file(folder / "model.safetensors").items()
    }
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def served(checkpoint, tmp_path_factory):
    """Serves a layout once, and keeps its answers and its ranks' experts."""
    from scripts.harness.tiny_model import SERVE_ARGUMENTS

    @functools.cache
    def served(layout: str):
        folder = tmp_path_factory.mktemp(layout)
        flags, variables = LAYOUTS[layout]
        arguments = [
            *(*SMALL_SERVER, *SERVE_ARGUMENTS, *flags),
            f"--max-logprobs={VOCABULARY}",
            "--worker-extension-cls=tests.serving.expert_report.ExpertReport",
        ]
        paths = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]
        environment = variables | {
            "HF_HUB_OFFLINE": "1",
            "VLLM_SERVER_DEV_MODE": "1",
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        }
        with serve(checkpoint, arguments, log=folder / "log", environment=environment) as server:
            ask = functools.partial(log_probabilities, server)
            engines = [0, 1] if layout == "dp2-ep" else [0, 0]
            # With two engines, each works while the other is idle, and then both work.
            alone = list(map(ask, PROMPTS, engines))
            with ThreadPoolExecutor() as pool:
                together = list(pool.map(ask, PROMPTS, engines))
            call(server, "/collective_rpc", {"method": "report_experts", "args": [str(folder)]})
            metrics = call(server, "/metrics").decode()
            status = [sys.executable, "-m", "vllm_graft", "status", "--json", "--url", server.url]
            processes = json.loads(subprocess.check_output(status))["processes"]
        reports = [json.loads(path.read_text()) for path in folder.glob("*.json")]
        return SimpleNamespace(
            answers=[*alone, *together],
            experts={report["rank"]: report["layers"] for report in reports},
            metrics=metrics,
            processes=processes,
        )

    return served


def call(server, path: str, body: dict | None = None, engine: int = 0) -> bytes:
    headers = {"Content-Type": "application/json", "X-data-parallel-rank": str(engine)}
    request = urllib.request.Request(server.url + path, body and json.dumps(body).encode(), headers)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(request, timeout=600) as response:
            return response.read()
    except OSError as error:
        raise server.failure(f"failed {path}: {error}") from None


def log_probabilities(server, prompt, engine: int):
    """[STEPS, VOCABULARY]. The tokens are forced, so that a near-tie cannot change what follows."""
    body = {
        "prompt": prompt,
        "max_tokens": STEPS,
        "allowed_token_ids": [FORCED_TOKEN],
        "logprobs": VOCABULARY,
        "return_tokens_as_token_ids": True,
    }
    choice = json.loads(call(server, "/v1/completions", body, engine))["choices"][0]
    steps = choice["logprobs"]["top_logprobs"]
    return torch.tensor([[step[f"token_id:{i}"] for i in range(VOCABULARY)] for step in steps])


def reference(checkpoint, prompt):
    from scripts.harness.tiny_model import reference_logprobs

    return reference_logprobs(checkpoint, prompt + [FORCED_TOKEN] * (STEPS - 1))[-STEPS:]


def errors(answers, expected) -> list[float]:
    found = [(a - b).abs().mean().item() for a, b in zip(answers, expected, strict=True)]
    print("mean errors:", *(f"{error:.4f}" for error in found))
    return found


def test_one_rank_matches_transformers(served, checkpoint):
    expected = [reference(checkpoint, prompt) for prompt in PROMPTS] * 2
    assert all(error < TOLERANCE for error in errors(served("tp1").answers, expected))


@pytest.mark.parametrize("layout", [pytest.param("tp2", marks=NEWEST), *WITH_EP])
def test_a_split_model_matches_one_rank(served, layout):
    found = errors(served(layout).answers, served("tp1").answers)
    assert all(error < TOLERANCE for error in found)


@pytest.mark.parametrize("layout", WITH_EP)
def test_each_rank_holds_only_its_own_experts_at_full_width(served, checkpoint, layout):
    import transformers

    model = transformers.Qwen3_5MoeForConditionalGeneration.from_pretrained(checkpoint)
    held = served(layout).experts
    assert sorted(held) == [0, 1]
    for rank, layers in held.items():
        for layer, whole in zip(layers, model.model.language_model.layers, strict=True):
            for name, found in layer.items():
                own = getattr(whole.mlp.experts, f"{name}_proj").chunk(2)[rank]
                assert found == pytest.approx(fingerprints(own), rel=1e-9)


@NEWEST
def test_each_data_parallel_engine_served_its_own_requests(served):
    finished = r'^vllm:request_success_total{engine="(\d)",finished_reason="length".* (\S+)$'
    counts = re.findall(finished, served("dp2-ep").metrics, re.MULTILINE)
    assert sorted(counts) == [("0", "2.0"), ("1", "2.0")]


@NEWEST
@pytest.mark.parametrize(
    ("layout", "workers"), [("dp2-ep", [(0, 0), (1, 0)]), ("tp2-ep-flag", [(0, 0), (0, 1)])]
)
def test_status_lists_every_rank(served, layout, workers):
    processes = served(layout).processes
    assert [(p["engine"], p["rank"]) for p in processes if p["role"] == "worker"] == workers
    assert len({process["digest"] for process in processes}) == 1


def test_the_tolerance_would_show_a_missing_rank(checkpoint, tmp_path):
    import transformers

    model = transformers.Qwen3_5MoeForConditionalGeneration.from_pretrained(checkpoint)
    for layer in model.model.language_model.layers:
        layer.mlp.experts.down_proj.data.chunk(2)[1].zero_()
    model.save_pretrained(tmp_path)
    whole, half = ([reference(m, prompt) for prompt in PROMPTS] for m in (checkpoint, tmp_path))
    assert min(errors(half, whole)) > 3 * TOLERANCE
