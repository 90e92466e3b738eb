from benchmarks.takeover import is_taken, table_of


def test_a_batch_is_taken_near_the_floor_or_far_ahead_of_triton():
    assert is_taken(floor_us=100, triton_us=110, ours_us=114)
    assert is_taken(floor_us=10, triton_us=30, ours_us=20)
    assert not is_taken(floor_us=100, triton_us=170, ours_us=116)


def test_a_run_ends_at_a_batch_that_is_not_taken():
    verdicts = {"a": {1: True, 2: True, 4: False, 8: True}, "b": {1: False}}
    rows = [
        {"shape": shape, "tokens": tokens, "taken": taken}
        for shape in verdicts
        for tokens, taken in verdicts[shape].items()
    ]
    assert table_of(rows) == {"a": [[1, 2], [8, 8]], "b": []}
