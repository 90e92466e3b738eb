"""The servers that are compared, and the flags and variables of each."""

import dataclasses
import importlib.util
import json
import re
import shlex
from dataclasses import dataclass, field

SIDES = {"stock": "Stock", "best": "Best stock", "ours": "Ours"}
MOST_REQUESTS_WITH_DRAFTS = 64

_BEST_GRAPHS = [
    *(1, 2, 4),
    *range(8, 256, 8),
    *range(256, 513, 32),
    *range(640, 2049, 128),
    *range(2560, 4097, 512),
    *range(5120, 8193, 1024),
]
# Up to the largest graph, stock's attention takes 16 KiB a token for each split. Its default of 32
# splits runs it out of memory at 8,192 tokens.
_BEST_SPLITS = 16
_VARIANT = re.compile(r"([A-Za-z0-9][\w.-]*)=(\S+)(.*)", re.DOTALL | re.ASCII)
_VARIABLE = re.compile(r"[A-Z_][A-Z0-9_]*=")


@dataclass(frozen=True)
class Side:
    name: str
    base: str
    """One of SIDES."""
    flags: tuple[str, ...] = ()
    variables: dict[str, str] = field(default_factory=dict)
    drafts: int = 0

    @property
    def label(self) -> str:
        return f"{self.name}+{self.drafts}" if self.drafts else self.name

    def settled(self, drafts: int, synthetic: bool, common: list[str], on_gpu: bool) -> "Side":
        """With all that its base implies. Its own flags come last, so that they win."""
        settings: dict[str, object] = {}
        if drafts:
            drafting: dict[str, object] = {"method": "mtp", "num_speculative_tokens": drafts}
            if synthetic:
                drafting["rejection_sample_method"] = "synthetic"
                drafting["synthetic_acceptance_length"] = 1 + 2 * drafts / 3
            if self.base == "best":
                drafting["draft_lm_head_quantization"] = "fp8"
            # Field by field, so that a variant can change one.
            settings = {f"speculative-config.{name}": drafting[name] for name in drafting}
            settings["max-num-seqs"] = MOST_REQUESTS_WITH_DRAFTS
        if self.base == "best":
            settings["compilation-config.cudagraph_capture_sizes"] = json.dumps(_BEST_GRAPHS)
            settings["attention-config.flash_attn_max_num_splits_for_cuda_graph"] = _BEST_SPLITS
        if self.base != "ours" and on_gpu and not importlib.util.find_spec("flashinfer"):
            settings["gdn-prefill-backend"] = "triton"
        flags = [f"--{name}={value}" for name, value in settings.items()]
        flags += ["--use-replayssm"] * (self.base == "best")
        kernels = "0" if self.base != "ours" else "require" if on_gpu else "1"
        return dataclasses.replace(
            self,
            flags=(*flags, *common, *self.flags),
            variables={"VLLM_GRAFT_KERNELS": kernels} | self.variables,
            drafts=drafts,
        )


def parse_variant(text: str) -> Side:
    """`NAME=SIDE`, then variables, then flags, with a shell's quoting."""
    match = _VARIANT.fullmatch(text.strip())
    if not match or match[2] not in SIDES or match[1] in SIDES:
        raise ValueError(f"it must start with a new name, `=` and one of {', '.join(SIDES)}")
    words = shlex.split(match[3])
    variables = dict(word.split("=", 1) for word in words if _VARIABLE.match(word))
    flags = tuple(word for word in words if not _VARIABLE.match(word))
    return Side(match[1], match[2], flags, variables)
