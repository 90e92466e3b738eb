import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from vllm_graft.cli import main
from vllm_graft.cli.parser import parse


def test_vllms_arguments_follow_two_dashes_wherever_the_options_are():
    args = parse(["--json", "verify", "m", "--batches", "4,1", "--", "--seed", "3", "--json"])
    assert (args.model, args.batches, args.json) == ("m", [4, 1], True)
    assert args.vllm_arguments == ["--seed", "3", "--json"]
    assert parse(["add", "--name", "verify", "--", "-odd.patch"]).source == "-odd.patch"


@pytest.mark.parametrize(
    ("content", "reason"), [(b"\n \r\n", "no prompt"), (b"caf\xe9", "not UTF-8"), (None, "No such")]
)
def test_a_bad_prompt_file_is_named(tmp_path, capsys, content, reason):
    path = tmp_path / "prompts.txt"
    if content:
        path.write_bytes(content)
    assert main(["verify", "m", "--prompts", str(path)]) == 2
    assert reason in capsys.readouterr().err


@pytest.mark.vllm
def test_vllms_own_complaint_is_shown(capsys):
    assert main(["verify", "m", "--", "--no-such-option"]) == 1
    assert "unrecognized arguments: --no-such-option" in capsys.readouterr().err


def verify(model, *arguments, **environment):
    command = [sys.executable, "-m", "vllm_graft", "verify", str(model), "--json", *arguments]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    return result.returncode, json.loads(result.stdout)


SMALL_ENGINE = [
    "--skip-tokenizer-init",
    "--language-model-only",
    "--max-model-len=512",
    "--gpu-memory-utilization=0.01",
    "--kv-cache-memory-bytes=500000000",
]
NO_WARM_UP = '--kernel-config={"enable_jit_warmup": false}'


@pytest.mark.gpu
@pytest.mark.vllm
@pytest.mark.parametrize("broken", [False, True])
@pytest.mark.parametrize(
    "has_ring", [False, pytest.param(True, marks=pytest.mark.vllm(">=0.36.0"))]
)
def test_it_catches_a_kernel_that_forgets_to_decay(tmp_path, broken, has_ring):
    import torch

    import vllm_graft
    from scripts.harness.accuracy import write_checkpoint
    from scripts.harness.engine import is_default_release

    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    package = shutil.copytree(Path(vllm_graft.__file__).parent, tmp_path / "vllm_graft")
    if broken:
        # The library is built from a spoilt copy, and stands under the name of the right sources.
        spoilt = shutil.copytree(package, tmp_path / "spoilt" / "vllm_graft")
        source = spoilt / "kernels/gated_delta" / ("ring.cuh" if has_ring else "decode.cu")
        text = source.read_text()
        kept = text.replace("state.scale(expf(last));", "")
        source.write_text(kept.replace("s.decay[token], s.beta", "1.0f, s.beta"))
        assert source.read_text() != text
        build = [sys.executable, "-m", "vllm_graft.kernels.build"]
        library = subprocess.check_output(build, cwd=spoilt.parent, text=True).strip()
        shutil.copy(library, next(package.glob("kernels/lib/*.so")))
    write_checkpoint(tmp_path / "model", is_fp8=True)
    torch.cuda.empty_cache()
    flags = [*SMALL_ENGINE, '--compilation-config={"cudagraph_capture_sizes": [1, 8, 32]}']
    if is_default_release():
        flags += [NO_WARM_UP, "--use-replayssm" if has_ring else "--no-use-replayssm"]
    status, report = verify(tmp_path / "model", "--batches=1,8,32", "--", *flags, PYTHONPATH=path)
    print(report)
    running = [outcome["kernel"] for outcome in report["kernels"] if outcome["in_use"]]
    assert ("the state ring" in running) == has_ring
    verdicts = [row["comparison"]["verdict"] for row in report["batches"]]
    assert (status, verdicts) == ((1, ["differs"] * 3) if broken else (0, ["agrees"] * 3))


@pytest.mark.gpu
@pytest.mark.vllm(">=0.36.0")
def test_with_drafts_it_covers_the_ring_attention_and_both_heads(tmp_path):
    import torch

    from scripts.harness.accuracy import write_checkpoint

    # The draft head keeps one row of each 64. In a tiny vocabulary, the best two often share those.
    write_checkpoint(tmp_path, is_fp8=True, vocabulary=32_768)
    torch.cuda.empty_cache()
    graphs = '--compilation-config={"cudagraph_capture_sizes": [4, 32]}'
    drafts = '--speculative-config={"method": "mtp", "num_speculative_tokens": 3}'
    flags = [*SMALL_ENGINE, NO_WARM_UP, graphs, drafts]
    status, report = verify(tmp_path, "--batches=1,8", "--", *flags)
    print(report)
    running = {outcome["kernel"] for outcome in report["kernels"] if outcome["in_use"]}
    assert {"the state ring", "the attention kernel"} <= running
    checks = ("comparison", "drafts", "top_logits")
    verdicts = [row[check]["verdict"] for row in report["batches"] for check in checks]
    assert verdicts == ["agrees"] * 6
    assert status == 0


@pytest.fixture
def tiny(tmp_path):
    from scripts.harness import host, server, tiny_model

    if host.device() == "hopper":
        pytest.skip("our kernels run here")
    flags = [*server.SMALL_SERVER, *tiny_model.SERVE_ARGUMENTS]
    return tiny_model.build_tiny_model(tmp_path / "model"), flags


@pytest.mark.slow
@pytest.mark.vllm
def test_without_our_kernels_it_says_why(tiny):
    model, flags = tiny
    status, report = verify(model, "--", *flags)
    assert status == 1
    assert "nothing to compare: they need a Hopper GPU" in report["errors"][0]["message"]


@pytest.mark.slow
@pytest.mark.vllm
def test_stock_agrees_with_its_own_tokens_and_not_with_other_weights(tiny, tmp_path):
    """Stock leads in our kernels' place. Other weights stand in for a kernel that is wrong."""
    from scripts.harness.tiny_model import build_tiny_model
    from vllm_graft.verify.prompts import PROMPTS
    from vllm_graft.verify.sides import Sides

    model, flags = tiny
    task = {"model": str(model), "batches": [2], "tokens": 8, "prompts": PROMPTS[:2]}
    task["vllm_arguments"] = flags
    lead = (
        "import json, sys; from vllm_graft.verify import job; task = json.loads(sys.argv[1]);"
        "json.dump(job.decode_freely(job._start(task), task), open(sys.argv[2], 'w'))"
    )
    subprocess.run([sys.executable, "-c", lead, json.dumps(task), tmp_path / "runs"], check=True)
    runs = json.loads((tmp_path / "runs").read_text())

    sides = Sides(sys.executable, None, False, print)
    (same,) = sides.follow(task, runs)
    assert (same.comparison.verdict, same.comparison.tokens) == ("agrees", 64)
    other = build_tiny_model(tmp_path / "other", seed=1)
    (different,) = sides.follow(task | {"model": str(other)}, runs)
    assert different.comparison.verdict == "differs"


@pytest.mark.vllm
@pytest.mark.parametrize(("missed", "status"), [(1, 0), (300, 1)])
def test_missed_drafts_fail_it_though_the_output_agrees(monkeypatch, capsys, missed, status):
    """Both engines need a GPU, so their results stand in."""
    run = {"batch": 1, "decoded": [-1.0], "read": [-1.0], "speed": 9, "drafts": [1000, missed]}
    result = {"kernels": [], "runs": [run]}
    monkeypatch.setattr("vllm_graft.verify.sides.Sides.run", lambda *_, **__: result)
    assert main(["verify", "m"]) == status
    assert f"{1000 - missed} of 1,000 drafts are stock's" in capsys.readouterr().out


@pytest.mark.vllm
@pytest.mark.parametrize("missed", [0, 1])
def test_one_missed_top_logit_fails_it(monkeypatch, capsys, missed):
    """Both engines need a GPU, so their results stand in."""
    run = {"batch": 1, "decoded": [-1.0], "read": [-1.0], "speed": 9}
    result = {"kernels": [], "runs": [run | {"top_logits": [100, missed, 30_000]}]}
    monkeypatch.setattr("vllm_graft.verify.sides.Sides.run", lambda *_, **__: result)
    assert main(["verify", "m"]) == missed
    text = f"{100 - missed} of 100 tokens have the whole head's best logits, from 300 rows a step"
    assert text in capsys.readouterr().out
