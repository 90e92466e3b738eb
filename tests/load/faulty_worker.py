"""Faults for the load driver to find, as a worker extension."""

import torch


class Faults:
    def leak(self):
        vars(self).setdefault("leaked", []).append(torch.ones(64 << 20, dtype=torch.uint8))

    @torch.no_grad()
    def poison(self):
        for name, weight in self.model_runner.model.named_parameters():
            if name.endswith("model.norm.weight"):
                weight.fill_(torch.nan)
