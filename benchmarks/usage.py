"""What the GPU benchmarks check before they start."""

import argparse
import sys
from pathlib import Path

from scripts.harness import host


def stock_site(text: str) -> Path:
    if not Path(text, "vllm").is_dir():
        raise argparse.ArgumentTypeError(f"there is no vllm/ in {text}")
    if Path(text, "vllm", "_graft").is_dir():
        raise argparse.ArgumentTypeError(f"the vllm/ in {text} has a kit, so it is not stock")
    return Path(text)


def require_hopper() -> None:
    if host.device() != "hopper":
        sys.exit("error: the benchmarks need a Hopper GPU (H100 or H200), and none was found")
    host.configure_environment()
