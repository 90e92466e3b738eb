import pytest


@pytest.mark.slow
@pytest.mark.vllm
def test_vllm_bench_serve_gives_its_figures(tmp_path):
    from benchmarks.serving import bench_serve
    from scripts.harness import server, tiny_model

    model = tiny_model.build_tiny_model(tmp_path / "model")
    flags = [*server.SMALL_SERVER, *tiny_model.SERVE_ARGUMENTS]
    with server.serve(model, flags, log=tmp_path / "log") as running:
        figures = bench_serve(running.url, model, 1, tokens=(8, 3))
    assert list(figures) == ["output_throughput", "median_tpot_ms", "median_ttft_ms"]
    assert all(figure > 0 for figure in figures.values())
