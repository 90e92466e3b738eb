"""Serves a model on one rank or two, and asks it what the tests of two ranks compare."""

import contextlib
import itertools
import random
import time
from concurrent.futures import ThreadPoolExecutor

import torch

from scripts.harness.server import ServerError, claim_port, excerpt, serve, started
from vllm_graft.cli.server_client import ask_server

_TP, _DP, _EP = "--tensor-parallel-size=2", "--data-parallel-size=2", "--enable-expert-parallel"
LAYOUTS = {"one": [], "tp2": [_TP], "tp2-ep": [_TP, _EP], "dp2-ep": [_DP, _EP]}
_ARRIVAL_SECONDS = 0.5  # A paused server does not say which requests it has.
# NCCL refuses two ranks on one card unless it takes them for machines, joined by sockets.
_OVER_LOOPBACK = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_P2P_DISABLE": "1",
    "NCCL_SHM_DISABLE": "1",
    "NCCL_NVLS_ENABLE": "0",
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
    # FlashInfer's all-reduce needs a card each. This back end then gives way to NCCL.
    "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
    "VLLM_FLASHINFER_ALLREDUCE_BACKEND": "mnnvl",
}


@contextlib.contextmanager
def serve_layout(model, layout, arguments, folder, environment):
    """Two ranks have a card each where there are two, and otherwise pose as two machines."""
    arguments = [*arguments, *LAYOUTS[layout], "--language-model-only", "--skip-tokenizer-init"]
    environment = environment | {"VLLM_SERVER_DEV_MODE": "1"}  # For /pause.
    with contextlib.ExitStack() as stack:
        if layout != "one" and torch.cuda.device_count() < 2:
            arguments += ["--nnodes=2", "--master-addr=127.0.0.1", "--disable-custom-all-reduce"]
            arguments += [
                f"--{name}-port={claim_port()}" for name in ("master", "data-parallel-rpc")
            ]
            environment = environment | _OVER_LOOPBACK | {"NCCL_HOSTID": "first"}
            second = [*arguments, "--node-rank=1", "--headless"]
            other = environment | {"NCCL_HOSTID": "second"}
            stack.enter_context(_also_showing(folder / "second.log"))
            stack.enter_context(started(model, second, folder / "second.log", other))
        log = folder / "first.log"
        yield stack.enter_context(serve(model, arguments, log=log, environment=environment))


@contextlib.contextmanager
def _also_showing(log):
    """The first rank may fail only because the second has."""
    try:
        yield
    except ServerError as error:
        raise ServerError(f"{error}\n\n{excerpt(log)}") from None


def _complete(server, engine, prompt, length, **options):
    body = {"prompt": prompt, "max_tokens": length, "ignore_eos": True} | options
    body |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
    return server.ask("/v1/completions", body, engine)["choices"][0]


def decode_together(server, engines, vocabulary, lengths, rounds):
    """Requests as `accuracy.mean_error` takes them. Their uneven lengths leave padded rows.

    A round's prompts start in one step, since a step's size decides which kernels round it.
    """

    def request(index, length):
        prompt = random.Random(index).sample(range(vocabulary), 40)
        choice = _complete(server, index % engines, prompt, length, seed=index, logprobs=vocabulary)
        steps = choice["logprobs"]["top_logprobs"]
        logprobs = [[step[f"token_id:{token}"] for token in range(vocabulary)] for step in steps]
        return {"tokens": prompt + choice["token_ids"], "logprobs": logprobs}

    decoded = []
    with ThreadPoolExecutor(len(lengths)) as pool:
        for _ in range(rounds):
            server.ask("/pause?mode=keep&clear_cache=false", {})
            answers = pool.map(request, itertools.count(len(decoded)), lengths)
            time.sleep(_ARRIVAL_SECONDS)
            server.ask("/resume", {})
            decoded += answers
    return decoded


def lopsided_traffic(server, engines, vocabulary, requests, longest):
    """Waves of ten sampled requests: all to one engine, then all to the other, then to both.

    Returns each request's count of tokens, and the log-probabilities, which every second asks for.
    """

    def request(index):
        draw, wave = random.Random(index), index // 10 % 3
        prompt = draw.choices(range(vocabulary), k=draw.randint(1, longest))
        options = {"top_k": 20, "top_p": 0.95} | ({"logprobs": 0} if index % 4 < 2 else {})
        choice = _complete(server, (wave if wave < 2 else index) % engines, prompt, 4, **options)
        return len(choice["token_ids"]), (choice["logprobs"] or {}).get("token_logprobs", [])

    with ThreadPoolExecutor(10) as pool:
        waves = (range(first, min(first + 10, requests)) for first in range(0, requests, 10))
        return [answer for wave in waves for answer in pool.map(request, wave)]


def kernels_in_use(server):
    """For each worker."""
    workers = [each for each in ask_server(server.url)["processes"] if each["role"] == "worker"]
    return [{kernel["kernel"] for kernel in w["kernels"] if kernel["in_use"]} for w in workers]
