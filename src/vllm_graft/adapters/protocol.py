"""What `binding` asks of a module that moves one kind of layer to a kernel."""

from typing import Any, Protocol


class Adapter(Protocol):
    KERNEL: str
    """The kernel's name in the log. The adapter calls `note_launch` with it and the layer."""

    BATCHES: str
    """The batches that the kernel takes, for the log."""

    def is_meant_for(self, config: Any) -> bool:
        """Whether this rank's model has layers that `covers` should pick."""

    def covers(self, name: str, layer: Any) -> bool: ...

    def bind(self, layer: Any, config: Any) -> str | None:
        """Moves the layer to our kernel, or raises `Unsupported`. It may return other `BATCHES`."""
