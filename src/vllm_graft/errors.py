"""Failures that the user can act on."""

from __future__ import annotations

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Problem:
    """What is wrong, where, and the way out. `kit` is given only in a stack of several."""

    message: str
    hint: str
    change: str | None = None
    file: str | None = None
    hunk: int | None = None
    kit: str | None = None

    def __str__(self) -> str:
        file = None if f"{self.change}".endswith(f"/{self.file}") else self.file
        place = (self.kit, self.change, file, f"hunk {self.hunk}" if self.hunk else None)
        return ": ".join(part for part in (*place, self.message) if part)


class GraftError(Exception):
    """The kit does not fit, or a check failed."""

    exit_code = 1

    def __init__(self, *problems: Problem) -> None:
        super().__init__("\n".join(map(str, problems)))
        self.problems = problems

    def within(
        self, *, change: str | None = None, file: str | None = None, kit: str | None = None
    ) -> GraftError:
        """The same error, with the place filled in where the raiser did not know it."""
        return type(self)(
            *(
                replace(p, change=p.change or change, file=p.file or file, kit=p.kit or kit)
                for p in self.problems
            )
        )


class UsageError(GraftError):
    """An option names something that is not there."""

    exit_code = 2


def refusal(
    message: str,
    hint: str,
    *,
    change: str | None = None,
    file: str | None = None,
    hunk: int | None = None,
) -> GraftError:
    """An error with a single problem."""
    return GraftError(Problem(message, hint, change, file, hunk))
