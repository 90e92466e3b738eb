"""The file of results: every server that was run, oldest first, with the rows that it served."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

_FORMAT = 1

Record = dict[str, Any]
"""One server."""


@dataclass
class Results:
    model: str
    servers: list[Record] = field(default_factory=list)

    @classmethod
    def read(cls, path: Path) -> "Results":
        try:
            content = json.loads(path.read_bytes())
            if content["format"] != _FORMAT:
                raise ValueError(f"its format is {content['format']}")
            return cls(content["model"], content["servers"])
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path} is no file of this benchmark's results: {error!r}") from None

    def write(self, path: Path) -> None:
        """Whole or not at all, since a run may be cut off at any time."""
        content = {"format": _FORMAT, "model": self.model, "servers": self.servers}
        unfinished = path.with_name(f"{path.name}.part")
        unfinished.write_text(json.dumps(content, indent=1) + "\n")
        unfinished.replace(path)

    def latest(self) -> dict[tuple[int, str], dict[str, Record]]:
        """For so many drafts and a row, the last server of each side that timed it."""
        found: dict[tuple[int, str], dict[str, Record]] = {}
        for server in self.servers:
            for name in server["rows"]:
                found.setdefault((server["drafts"], name), {})[server["side"]] = server
        return found
