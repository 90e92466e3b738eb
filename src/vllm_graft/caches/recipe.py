"""The list of what is baked on a release."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from vllm_graft.kernels.build import BuildError


@dataclass
class Recipe:
    models: list[str]
    """Architectures whose classes are inspected."""
    modules: list[str]
    """These, and all that they import, get bytecode."""
    gemms: list[dict[str, int]]
    """Each projection's largest product, as the fields of a `Gemm`."""
    triton: dict[str, list[str]]
    """The variants of each `module:kernel`."""
    parameters: dict[str, str] = field(default_factory=dict)
    """The names that each kernel's parameters had when its variants were listed."""

    @classmethod
    def read(cls, path: Path) -> "Recipe":
        try:
            return cls(**json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise BuildError(f"{path} is not a recipe: {error}") from None

    def write(self, path: Path) -> None:
        self.triton = {name: sorted(self.triton[name]) for name in sorted(self.triton)}
        self.parameters = dict(sorted(self.parameters.items()))
        path.write_text(json.dumps(asdict(self), indent=1) + "\n")

    def add(self, kernel: str, parameters: str, variant: str) -> bool:
        """Returns whether it is new. Variants that were listed for other parameters go."""
        if self.parameters.get(kernel, parameters) != parameters:
            self.remove(kernel)
        self.parameters[kernel] = parameters
        if is_new := variant not in self.triton.setdefault(kernel, []):
            self.triton[kernel].append(variant)
        return is_new

    def remove(self, kernel: str) -> None:
        self.triton.pop(kernel, None)
        self.parameters.pop(kernel, None)
