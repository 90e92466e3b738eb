"""Works out how each proof ended from the events that the pytest plugin wrote."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

# Of a proof's several tests, the first outcome here speaks for all.
_PRECEDENCE = ("error", "failed", "passed", "skipped")


@dataclass(frozen=True)
class Result:
    """`outcome` is `passed`, `failed`, `skipped`, or `error` if it ended for another reason.

    `skipped` is why some of a proof's tests did not run, where others did. `unexcused` is the
    first reason for a skip that is not missing hardware.
    """

    outcome: str
    reason: str = ""
    trace: str = ""
    skipped: str = ""
    unexcused: str = ""


class Session:
    """One pytest process. `death` stands for the result of whatever it was doing if cut short."""

    def __init__(self, events: Sequence[dict[str, Any]], death: Result) -> None:
        self._death = death
        self._tests: dict[str, list[str]] | None = None
        self._started: dict[str, None] = {}
        self._finished: set[str] = set()
        self._results: dict[str, list[Result]] = {}
        for event in events:
            match event:
                case {"event": "collected", "tests": tests}:
                    self._tests = tests
                case {"event": "start", "test": test}:
                    self._started[test] = None
                case {"event": "finish", "test": test}:
                    self._finished.add(test)
                case {"event": "result", "test": key, **fields}:
                    self._results.setdefault(key, []).append(Result(**fields))
                case {"event": "uncollected", "proof": key, **fields}:
                    self._results.setdefault(key, []).append(Result(**fields))

    @property
    def collected(self) -> bool:
        return self._tests is not None

    def result(self, proof: str) -> Result | None:
        """None if the process ended before the proof had its turn."""
        tests = self._tests_of(proof)
        if any(test in self._started and test not in self._finished for test in tests):
            return self._death
        if not self.collected or not self._finished.issuperset(tests):
            return None
        results = [r for key in (proof, *tests) for r in self._results.get(key, ())]
        if not results:
            return Result("error", "no test has this name")
        worst = min(results, key=lambda result: _PRECEDENCE.index(result.outcome))
        skips = (r.reason for r in results if r.outcome == "skipped" != worst.outcome)
        unexcused = next((r.unexcused for r in results if r.unexcused), "")
        return Result(worst.outcome, worst.reason, worst.trace, next(skips, ""), unexcused)

    def followed_another(self, proof: str) -> bool:
        """Whether another proof ran before this one, and may have left something behind."""
        tests = self._tests_of(proof)
        return bool(tests and self._started) and next(iter(self._started)) not in tests

    def _tests_of(self, proof: str) -> list[str]:
        return (self._tests or {}).get(proof, [])
