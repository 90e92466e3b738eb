"""A real `vllm serve`, from the patched tree, computes what transformers computes."""

import importlib.util
import json
import os
import socket

import pytest

from scripts.harness import host
from scripts.harness.server import SMALL_SERVER, ServerError, serve
from vllm_graft.cli import main
from vllm_graft.kit import kit_digest, shipped_kit

pytestmark = pytest.mark.vllm(">=0.22.1")

PROMPT = list(range(40, 200, 7))


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    from scripts.harness.tiny_model import build_tiny_model

    return build_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def server(request, tmp_path_factory):
    if host.device() == "cpu" and importlib.util.find_spec("vllm._C_AVX2") is None:
        pytest.skip("needs a GPU or vLLM's CPU extension")
    from scripts.harness.tiny_model import SERVE_ARGUMENTS

    arguments = [*SMALL_SERVER, *SERVE_ARGUMENTS]
    if host.device() != "cpu":
        arguments.append("--gdn-prefill-backend=triton")  # FlashInfer's may have to be compiled.
    log = tmp_path_factory.mktemp("server") / "serve.log"
    checkpoint = request.getfixturevalue("checkpoint")
    with serve(checkpoint, arguments, log=log, environment={"HF_HUB_OFFLINE": "1"}) as server:
        yield server
    with pytest.raises(ProcessLookupError):
        os.kill(server.process.pid, 0)


# The second prompt has the shape of a decode, and gets a state slot that the first has used.
@pytest.mark.parametrize("prompt", [PROMPT, PROMPT[:1]], ids=["long", "one token"])
def test_log_probabilities_match_transformers(server, checkpoint, prompt):
    from scripts.harness.tiny_model import reference_logprobs

    choice = server.complete(
        prompt,
        max_tokens=8,
        ignore_eos=True,
        logprobs=20,
        return_token_ids=True,
        return_tokens_as_token_ids=True,
    )
    expected = reference_logprobs(checkpoint, prompt + choice["token_ids"])[len(prompt) - 1 : -1]
    errors = [
        abs(logprob - row[int(token.removeprefix("token_id:"))].item())
        for row, served in zip(expected, choice["logprobs"]["top_logprobs"], strict=True)
        for token, logprob in served.items()
    ]
    assert len(errors) == 8 * 20
    # BF16 against FP32 gives a mean near 0.015. Without any one kind of block it is above 0.1.
    assert sum(errors) / len(errors) < 0.05
    assert max(errors) < 0.3


def test_a_text_prompt_gets_text(server):
    choice = server.complete("Hello", max_tokens=4, ignore_eos=True)
    assert choice["text"]
    assert choice["finish_reason"] == "length"


def test_the_server_names_the_kit(server):
    from vllm import __version__

    assert kit_digest(shipped_kit(), __version__) in server.log.read_text()


@pytest.mark.vllm(">0.22.1")
def test_its_worker_has_the_kit_and_says_which_kernels_run(server, capsys):
    assert main(["status", "--url", server.url, "--kit", str(shipped_kit()), "--json"]) == 0
    *_, worker = json.loads(capsys.readouterr().out)["processes"]
    assert (worker["role"], worker["engine"], worker["rank"]) == ("worker", 0, 0)
    assert worker["kernels"]
    for outcome in worker["kernels"]:
        assert outcome["detail"] in server.log.read_text()
        assert "nothing in this kit" not in outcome["detail"]


def test_a_refused_request_says_why(server):
    with pytest.raises(ServerError, match="answered 400"):
        server.complete(PROMPT, max_tokens=100_000)


def test_another_server_on_the_port_is_not_taken_for_ours(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        with (
            pytest.raises(ServerError, match=f"cannot listen on port {port}"),
            serve("unused", [], log=tmp_path / "log", port=port),
        ):
            pass
