"""Runs proofs with pytest against a scratch vLLM, in as few processes as is sound."""

from __future__ import annotations

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from vllm_graft.authoring.results import Result, Session
from vllm_graft.errors import refusal

_PLUGIN = "graft_proof_plugin"
_OPTIONS = (
    *("-p", _PLUGIN, "-p", "no:cacheprovider", "--continue-on-collection-errors"),
    *("--maxfail=0", "-m", "", "-k", ""),  # Every proof runs, whatever the kit's addopts leave out.
)
_GRACE_SECONDS = 45
_LOG_LINES = 40


@dataclass(frozen=True)
class Runner:
    """`search_path` holds what vLLM needs beyond the interpreter's own packages."""

    python: str
    kit: Path
    timeout: float
    search_path: tuple[Path, ...] = ()
    isolate: bool = False
    verbose: bool = False
    _loners: set[str] = field(default_factory=set, init=False)

    def require_pytest(self) -> None:
        command = [self.python, "-c", "import pytest"]
        if subprocess.run(command, env=self._environment(), capture_output=True).returncode:
            raise refusal(
                f"proofs need pytest, which {self.python} cannot import",
                "install pytest beside vLLM, then run `graft prove`",
            )

    def run(self, site: Path, proofs: Sequence[str], expected: str) -> dict[str, Result]:
        """Proofs share a process. One that surprises there runs by itself, in later calls too."""
        shutil.copyfile(Path(__file__).with_name("proof_plugin.py"), site / f"{_PLUGIN}.py")
        results: dict[str, Result] = {}
        shared = [] if self.isolate else [proof for proof in proofs if proof not in self._loners]
        waiting = [shared] if shared else []
        waiting += [[proof] for proof in proofs if self.isolate or proof in self._loners]
        while waiting:
            batch = waiting.pop(0)
            session, death = self._session(site, batch, expected)
            unreached = []
            for proof in batch:
                result = session.result(proof)
                if result is None:
                    unreached.append(proof)
                elif result.outcome in (expected, "skipped") or not session.followed_another(proof):
                    results[proof] = result
                else:
                    self._loners.add(proof)
                    waiting.append([proof])
            if unreached == batch and len(batch) == 1:
                results[batch[0]] = death
            elif unreached == batch:
                waiting += [[proof] for proof in batch]
            elif unreached:
                waiting.append(unreached)
        return results

    def _session(self, site: Path, proofs: list[str], expected: str) -> tuple[Session, Result]:
        with tempfile.TemporaryDirectory(prefix="run-", dir=site) as folder:
            request, events, log = (Path(folder, name) for name in ("request", "events", "log"))
            plain = expected == "failed" and not self.verbose
            asked = {"proofs": proofs, "events": str(events), "plain_faults": plain}
            request.write_text(json.dumps(asked))
            events.touch()
            files = dict.fromkeys(str(self.kit / proof.partition("::")[0]) for proof in proofs)
            with log.open("wb") as output:
                process = subprocess.Popen(
                    [self.python, "-m", "pytest", *_OPTIONS, f"--graft-request={request}", *files],
                    cwd=self.kit,
                    env=self._environment(site),
                    stdin=subprocess.DEVNULL,
                    stdout=sys.stderr if self.verbose else output,
                    stderr=subprocess.STDOUT,
                    start_new_session=True,
                )
            try:
                reason = self._wait(process, events)
                seen = [json.loads(line) for line in events.read_text().splitlines()]
            finally:
                _stop(process)
            tail = log.read_text(errors="replace").splitlines()[-_LOG_LINES:]
        for event in seen:
            if event["event"] == "foreign":
                raise refusal(
                    f"the proofs would import vLLM from {event['origin']}, not from graft's copy",
                    "take that folder out of the kit and pytest's path, then run `graft prove`",
                )
        death = Result("error", reason, "\n".join(tail))
        return Session(seen, death), death

    def _wait(self, process: subprocess.Popen[bytes], events: Path) -> str:
        """Returns how the process ended, or that it has been silent for too long."""
        size, since = 0, time.monotonic()
        while time.monotonic() - since < self.timeout:
            with suppress(subprocess.TimeoutExpired):
                status = process.wait(0.2)
                if status < 0:
                    return f"pytest was killed: {signal.strsignal(-status)}"
                return f"pytest exited early with status {status}"
            if (grown := events.stat().st_size) != size:
                size, since = grown, time.monotonic()
        return f"no result after {self.timeout:g} s"

    def _environment(self, *first: Path) -> dict[str, str]:
        folders = (*map(str, (*first, *self.search_path)), os.environ.get("PYTHONPATH"))
        return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, folders))}


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Interrupt pytest first, so that its fixtures stop the servers that they started."""
    try:
        process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE_SECONDS)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
