"""What test_engine.py runs in a process of its own: `python -m tests.v0_22.engine_job`."""

import collections
import json
import sys
from pathlib import Path

from scripts.harness import host

# The first prompt's output crosses into a second cache block, and the last has a decode's shape.
PROMPTS = [list(range(40, 68)), [7, 300, 9], [11]]
LENGTHS = [9, 6, 3]
FORCED = [5, 400, 77]


def greedy(length, **options):
    from vllm import SamplingParams

    return SamplingParams(max_tokens=length, temperature=0, ignore_eos=True, logprobs=5, **options)


def generate(engine, prompts, lengths, **options):
    outputs = engine.generate(
        [{"prompt_token_ids": prompt} for prompt in prompts],
        [greedy(n, **options) for n in lengths],
        use_tqdm=False,
    )
    return described(outputs)


def join(engine, launches):
    """A second prompt arrives once the first has a token."""
    core, finished = engine.llm_engine, []
    launches.clear()
    core.add_request("early", {"prompt_token_ids": [21, 22, 23]}, greedy(5))
    while not core.step():
        pass
    core.add_request("late", {"prompt_token_ids": [31, 32, 33, 34, 35]}, greedy(2))
    while core.has_unfinished_requests():
        finished += [output for output in core.step() if output.finished]
    assert len(finished) == 2
    return {"outputs": described(finished), "launches": dict(launches)}


def described(outputs):
    return [
        {
            "prompt": output.prompt_token_ids,
            "cached": output.num_cached_tokens,
            "tokens": output.outputs[0].token_ids,
            "logprobs": [
                [(token, each.logprob) for token, each in step.items()]
                for step in output.outputs[0].logprobs
            ],
        }
        for output in outputs
    ]


def count_launches():
    """By kernel and place: in a piece of the compiled graph, between two, or in plain Python."""
    from vllm_graft.kernels import library

    counts, loaded = collections.Counter(), library.load()

    class Counting:
        def __getattr__(self, name):
            frame, where = sys._getframe(), "python"
            while frame := frame.f_back:
                if frame.f_code.co_filename.endswith("piecewise_backend.py"):
                    where = "compiled"
                elif frame.f_code.co_filename.endswith("v0_22/gated_delta.py"):
                    where = "between"
            counts[f"{where} {name.removeprefix('graft_')}"] += 1
            return getattr(loaded, name)

    library._loaded = Counting()
    return counts


def decode(model, backend, is_async):
    from vllm.compilation.counter import compilation_counter

    from tests.v0_22 import cpu_engine

    engine, runner = cpu_engine.start(model, backend, is_async, enable_prefix_caching=True)
    launches = count_launches()
    result = {"first": generate(engine, PROMPTS, LENGTHS), "launches": dict(launches)}
    engine.reset_prefix_cache()
    runner.capture_model()
    result["reuses_on_cpu_attention"] = hasattr(runner, "graft_reuse")
    runner.attn_groups[-1][0].backend.get_name = lambda: "FLASH_ATTN"
    runner.capture_model()
    result["reusing"] = generate(engine, PROMPTS, LENGTHS)
    result["steps_reused"] = runner.graft_reuse.steps_reused
    result["resumed"] = generate(engine, [PROMPTS[0] + result["first"][0]["tokens"]], [3])
    result["joined"] = join(engine, launches)
    return result | {"loaded_from_cache": compilation_counter.num_aot_artifacts_loaded}


def draft(model, backend, is_async):
    """Random MTP weights guess nothing, so a second run gets some of the first one's tokens."""
    import torch

    from tests.v0_22 import cpu_engine
    from vllm_graft.verify import forcing

    speculation = {"method": "mtp", "num_speculative_tokens": 2}
    engine, runner = cpu_engine.start(
        model, backend, is_async, speculative_config=speculation, enable_prefix_caching=True
    )
    launches, prompt = count_launches(), PROMPTS[0]
    result = {"first": generate(engine, [prompt], [9]), "launches": dict(launches)}
    text, propose, steps = (
        prompt + result["first"][0]["tokens"] + [0] * 9,
        runner.drafter.propose,
        [],
    )

    def propose_known(**arguments):
        rejected = arguments["num_rejected_tokens_gpu"]
        known = int(runner.seq_lens[0]) + 1 - (0 if rejected is None else int(rejected[0]))
        drafts, right = propose(**arguments), 2 - len(steps) % 3
        drafts[0, :right] = torch.tensor(text[known : known + right])
        steps.append(right)
        return drafts

    runner.drafter.propose = propose_known
    engine.reset_prefix_cache()
    result |= {"accepting": generate(engine, [prompt], [9]), "steps": len(steps)}

    runner.drafter.propose = propose
    result["joined"] = join(engine, launches)
    forcing.start(runner)
    options = forcing.request_options(FORCED)
    return result | {"forced": generate(engine, PROMPTS[:2], [len(FORCED)] * 2, **options)}


if __name__ == "__main__":
    job, arguments, destination = sys.argv[1:]
    host.configure_environment()
    Path(destination).write_text(json.dumps(globals()[job](*json.loads(arguments))))
