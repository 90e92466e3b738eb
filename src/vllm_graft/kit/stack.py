"""Kits that apply one after another, each on the result of those before it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from vllm_graft.errors import GraftError, Problem, UsageError
from vllm_graft.kit.lock import Pins, read_pins
from vllm_graft.kit.model import Change, Kit
from vllm_graft.kit.reader import read_kit, shipped_kit

SHIPPED = "@shipped"


@dataclass(frozen=True)
class Layer:
    """A kit in a stack. Its name is for people: no digest covers it."""

    name: str
    kit: Kit

    @property
    def pins(self) -> Pins:
        return read_pins(self.kit.root)


@dataclass(frozen=True)
class Stack:
    """`layers` start with the kit that lies on stock."""

    layers: tuple[Layer, ...] = ()

    @property
    def top(self) -> Kit:
        """The kit that commands write to."""
        return self.layers[-1].kit

    @property
    def below(self) -> Stack:
        return Stack(self.layers[:-1])

    @property
    def names(self) -> list[str]:
        return [layer.name for layer in self.layers]

    def plus(self, kit: Kit) -> Stack:
        return Stack((*self.layers, Layer(self._name_for(kit.root), kit)))

    def changes_for(self, release: str) -> list[tuple[Layer, Change]]:
        """Every kit's changes, in the order they apply."""
        found: list[tuple[Layer, Change]] = []
        for layer in self.layers:
            with self.blaming(layer.name):
                found += ((layer, change) for change in layer.kit.changes_for(release))
        return found

    def label(self, kit: str, change: str) -> str:
        """A change's name, with its kit's if there are several."""
        return f"{kit}: {change}" if self.layers[1:] and kit else change

    @contextmanager
    def blaming(self, kit: str) -> Iterator[None]:
        """Make errors name the kit, if there are several."""
        try:
            yield
        except GraftError as error:
            raise error.within(kit=kit if self.layers[1:] else None) from None

    def _name_for(self, root: Path) -> str:
        if any(layer.kit.root.resolve() == root.resolve() for layer in self.layers):
            raise UsageError(Problem(f"the kit in {root} is given twice", "pass each --kit once"))
        if root.resolve() == shipped_kit().resolve():
            return SHIPPED
        parts = root.resolve().parts
        endings = (str(Path(*parts[-length:])) for length in range(1, len(parts) + 1))
        return next(name for name in endings if name not in (*self.names, SHIPPED))


def kit_folder(source: str | Path) -> Path:
    """The folder that a value of `--kit` names."""
    return shipped_kit() if str(source) == SHIPPED else Path(source)


def read_stack(sources: Iterable[str | Path]) -> Stack:
    """Each source is a kit's folder, or `@shipped`."""
    roots = [kit_folder(source).resolve() for source in sources]
    stack = Stack()
    for root in roots:
        try:
            kit = read_kit(root)
        except GraftError as error:
            raise error.within(kit=stack._name_for(root) if roots[1:] else None) from None
        stack = stack.plus(kit)
    return stack


def as_stack(kits: Kit | Stack) -> Stack:
    return kits if isinstance(kits, Stack) else Stack().plus(kits)


def counterparts(applied: Sequence[str], wanted: Sequence[str]) -> dict[str, str]:
    """Which wanted kit each applied one is: that of its name, or else the next that is left.

    A kit may have been applied from a folder of another name, as it is in an image's build.
    """
    same = {name: name for name in applied if name in wanted}
    others = ([name for name in names if name not in same] for names in (applied, wanted))
    return same | dict(zip(*others, strict=False))
