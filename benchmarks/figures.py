"""The manual's figures from other benchmarks than `serve`: docs/figures.json, as Markdown."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.report import table


@dataclass(frozen=True)
class Figure:
    """One run. `columns` maps each heading to the format of its values; null is an empty cell."""

    command: str
    hardware: str
    software: str
    columns: dict[str, str]
    rows: list[list[Any]]

    def markdown(self) -> str:
        cells = (
            [
                "" if value is None else form.format(value)
                for form, value in zip(self.columns.values(), row, strict=True)
            ]
            for row in self.rows
        )
        source = f"Measured on {self.hardware} ({self.software}) by `{self.command}`."
        return f"{table(list(self.columns), cells)}\n{source}\n"


def read_figures(path: Path) -> dict[str, Figure]:
    try:
        return {name: Figure(**fields) for name, fields in json.loads(path.read_bytes()).items()}
    except (ValueError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is no file of figures: {error}") from None
