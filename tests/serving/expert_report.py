"""A worker extension with which each rank writes down the routed experts that it holds."""

import json
import os
from pathlib import Path


def fingerprints(experts) -> list[float]:
    """One number for each expert, whatever order the CPU's packing has put its weights in."""
    return experts.double().abs().flatten(1).sum(1).tolist()


class ExpertReport:
    def report_experts(self, folder: str) -> None:
        """To a file, because a data-parallel server returns only its first engine's answers."""
        layers = [
            {"gate_up": fingerprints(layer.w13_weight), "down": fingerprints(layer.w2_weight)}
            for layer in self.get_model().modules()
            if hasattr(layer, "w13_weight")
        ]
        from vllm.distributed import get_ep_group

        report = {"rank": get_ep_group().rank_in_group, "layers": layers}
        Path(folder, f"{os.getpid()}.json").write_text(json.dumps(report))
