"""The benchmark's model, shrunk until a CPU that interprets Triton can serve it."""

FLAGS = [
    "--worker-extension-cls=tests.benchmarks.cpu_vision.Extension",
    "--enforce-eager",
    "--max-model-len=1024",
    "--max-num-seqs=4",
    "--max-num-batched-tokens=1024",
    "--kv-cache-memory-bytes=67108864",
    "--gpu-memory-utilization=0.05",
    '--limit-mm-per-prompt={"image": {"count": 1, "width": 448, "height": 448}, "video": 0}',
]


def write_small_model(folder):
    from scripts.harness.whole_model import write_model

    return write_model(
        folder,
        is_fp8=False,
        layers=2,
        vocabulary=1024,
        tower={"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 1},
        layer_types=["linear_attention", "full_attention"],
        hidden_size=256,
        num_attention_heads=2,
        num_key_value_heads=1,
        linear_num_key_heads=1,
        linear_num_value_heads=1,
        num_experts=8,
        num_experts_per_tok=2,
        moe_intermediate_size=128,
        shared_expert_intermediate_size=128,
    )
