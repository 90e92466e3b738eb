"""Prefix caching at 64 tokens in blocks of 1,088: what hits, what it costs, and what it reads."""

import random

import pytest

_draw = random.Random(0)
with_and_without_drafts = pytest.mark.parametrize("drafts", [0, 3])


def text(length, draw=_draw):
    return draw.choices(range(50_000), k=length)


def serve(drafts=0, **options):
    from tests.proofs.cached_server import FINE, Server

    return Server(drafts, **FINE | options)


def serve_whole_blocks(drafts=0):
    """Stock's defaults."""
    return serve(drafts, prefix_match_unit=1088, enable_mamba_shared_prefix_checkpoint=False)


@with_and_without_drafts
def test_a_system_prompt_hits_from_the_third_request_on(drafts):
    server, system = serve(drafts), text(768)
    hits = [server.hit(system + text(length)) for length in (100, 2000, 30, 500)]
    # A drafter's keys depend on the next token, so the last unit is shared only with that token.
    assert hits == [0, 0, *[704 if drafts else 768] * 2]


def test_a_system_prompt_hits_among_requests_that_arrive_together():
    server, system = serve(), text(800)
    for _ in range(5):
        server.submit(system + text(200))
    server.finish()
    assert list(server.hits.values()) == [0, 0, 768, 768, 768]


def test_a_shared_prefix_is_still_found_once_an_answer_has_filled_its_block():
    server, system = serve(), text(800)
    server.ask(system + text(200), answer=200)
    assert [server.hit(system + text(200)) for _ in range(2)] == [0, 768]


@with_and_without_drafts
def test_a_repeated_prompt_hits_nearly_whole(drafts):
    server = serve(drafts)
    for length, hit in ((65, 64), (700, 640), (1088, 1024), (1089, 1088), (5000, 4992)):
        prompt = text(length)
        assert [server.hit(prompt) for _ in range(3)] == [0, hit, hit]


@with_and_without_drafts
def test_a_next_turn_hits_the_last_prompt_and_takes_one_step(drafts):
    server, draw = serve(drafts), random.Random(1)
    last = server.ask(text(16_300), answer=100)
    for _ in range(10):
        turn = [*last.all_token_ids, *text(draw.randint(100, 1200))]
        request = server.ask(turn, answer=draw.randint(60, 240))
        assert server.hits[request.request_id] >= last.num_prompt_tokens - 64
        assert len(server.chunks(request)) == 1
        last = request


@with_and_without_drafts
def test_a_second_question_about_a_document_hits(drafts):
    for length in (1200, 5000, 20_000):
        document = text(length)
        questions = [document + text(150) for _ in range(2)]
        for server in (serve_whole_blocks(drafts), serve(drafts)):
            assert [server.hit(prompt) for prompt in questions] == [0, length // 1088 * 1088]


def test_a_kernel_with_one_checkpoint_is_asked_for_one():
    server = serve(checkpoints=1)
    server.ask(text(5000))
    assert {len(group["0"]) for group in server.steps[0].mamba_prefill_checkpoints.values()} == {2}


@with_and_without_drafts
def test_traffic_without_hits_takes_the_same_steps_and_copies_nothing(drafts):
    def steps(server):
        draw = random.Random(2)
        for length in (1, 64, 65, 1088, 1089, 8192, 8193, 20_000, *draw.sample(range(3000), 30)):
            server.submit(text(length, draw), answer=draw.randint(1, 150))
            for _ in range(draw.choice([0, 0, 1, 20])):
                server.step()
        server.finish()
        assert not any(step.kv_cache_block_copies for step in server.steps)
        return [
            (step.num_scheduled_tokens, list(map(bool, step.scheduled_cached_reqs.new_block_ids)))
            for step in server.steps
        ]

    assert steps(serve(drafts)) == steps(serve_whole_blocks(drafts))


def test_a_long_prompt_after_a_short_hit_takes_no_further_step():
    server, system = serve(), text(100)
    requests = [server.ask(system + text(10_000)) for _ in range(3)]
    assert server.chunks(requests[0]) == [7616, 2484]
    assert server.chunks(requests[2]) == [7552, 2484]


def test_a_prompt_whose_state_was_evicted_takes_one_step():
    server, prompt = serve(), text(700)
    server.ask(prompt)
    planned = server.steps[0].mamba_prefill_checkpoints.values()
    server.scheduler.kv_cache_manager.evict_blocks({group["0"][1] for group in planned})
    assert server.chunks(server.ask(prompt)) == [700]
    assert server.hit(prompt) == 640


@with_and_without_drafts
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"scheduling_policy": "priority", "max_num_batched_tokens": 2500},
        {"checkpoints": 1, "max_num_batched_tokens": 500},
    ],
    ids=["default", "priorities", "small steps"],
)
def test_every_hit_reads_its_own_prefix_in_a_crowded_cache(drafts, options, seed=3):
    """The stand-in for the GPU checks each read."""
    from vllm.v1.request import RequestStatus

    blocks = 40 + 30 * drafts
    server, draw = serve(drafts, blocks=blocks, **options), random.Random(seed)
    requests = [server.ask(text(900, draw))]
    for _ in range(150):
        known = list(draw.choice(requests[-6:]).all_token_ids)
        kept = draw.choice([len(known), draw.randrange(len(known)), len(known) // 64 * 64])
        added = draw.choice([1, 2, 64, draw.randint(1, 300), draw.randint(1, 2500)])
        prompt = known[: kept % 5000] + text(added, draw)
        answer = draw.randint(1, 300 * (1 + drafts))
        requests.append(server.submit(prompt, answer, priority=draw.randrange(3)))
        for _ in range(draw.choice([0, 1, 30, 100])):
            server.step()
        if draw.random() < 0.1:
            server.scheduler.finish_requests(
                requests[-2].request_id, RequestStatus.FINISHED_ABORTED
            )
    server.finish()
    assert any(request.num_preemptions for request in requests)
    assert sum(hit % 1088 > 0 for hit in server.hits.values()) > 5
    assert server.scheduler.kv_cache_manager.block_pool.get_num_free_blocks() == blocks - 1
