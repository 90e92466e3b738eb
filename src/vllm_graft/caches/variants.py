"""A Triton kernel's variants as text, in terms that hold for any Triton.

A variant reads `*bf16:16 i32 =128 ; num_warps=4`: each argument's type, with `:16` if it is a
multiple of 16, or `=` and its value if it is a constant; then the options that are not defaults.
`:1` marks an integer whose alignment Triton did not look at, as when it is 1 and has a type hint.
"""

import json
from dataclasses import dataclass
from typing import Any

_ALIGNED, _ONE = ":16", ":1"
_SCALARS = {"i32": 2, "i64": 2 + 2**32, "u64": 2 + 2**63, "u1": True, "i1": True, "fp32": 0.5}
_OPTIONS = (
    "num_warps",
    "num_stages",
    "num_ctas",
    "maxnreg",
    "launch_pdl",
    "launch_cooperative_grid",
    "enable_fp_fusion",
    "enable_reflect_ftz",
)


@dataclass(frozen=True)
class _Pointer:
    dtype: Any
    address: int

    def data_ptr(self) -> int:
        return self.address


def describe(source: Any, metadata: dict[str, Any]) -> str | None:
    """From what Triton tells a compilation listener. None if an argument has no text."""
    from triton.backends.nvidia.compiler import CUDAOptions

    words = []
    for position, kind in enumerate(source.signature.values()):
        if kind == "constexpr":
            word = _describe_constant(source.constants[position,])
        elif kind in ("i32", "i64") and (position,) not in source.attrs:
            word = kind + _ONE
        elif isinstance(kind, str) and (kind[0] == "*" or kind in _SCALARS):
            word = kind + _ALIGNED * bool(source.attrs.get((position,)))
        else:
            word = None
        if word is None:
            return None
        words.append(word)
    chosen = [name for name in _OPTIONS if metadata.get(name) != getattr(CUDAOptions, name, None)]
    return " ".join([*words, ";", *(f"{name}={json.dumps(metadata[name])}" for name in chosen)])


def call_for(variant: str) -> tuple[list[Any], dict[str, Any]]:
    """Arguments and options for which Triton compiles that variant."""
    arguments, _, options = variant.rpartition(";")
    pairs = (option.split("=") for option in options.split())
    return list(map(_argument, arguments.split())), {name: json.loads(text) for name, text in pairs}


def _describe_constant(value: Any) -> str | None:
    import triton.language as tl

    if type(value) is tl.dtype:
        return f"=tl.{value}"
    if value is None or type(value) in (bool, int, float, str):
        return "=" + json.dumps(value).replace(" ", r"\u0020")
    return None


def _argument(word: str) -> Any:
    import triton.language as tl

    if word.startswith("=tl."):
        return tl.dtype(word.removeprefix("=tl."))
    if word.startswith("="):
        return json.loads(word[1:])
    if word.endswith(_ONE):
        return 1
    kind = word.removesuffix(_ALIGNED)
    if kind.startswith("*"):
        return _Pointer(tl.str_to_ty(kind[1:], None), 16 if kind != word else 2)
    return _SCALARS[kind] + 14 if kind != word else _SCALARS[kind]
