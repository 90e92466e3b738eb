"""Starts every side, and gives each its turn. What fails costs only its own row or server."""

import asyncio
import contextlib
import datetime
import sys
import time
from collections.abc import Awaitable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.serve import rows, tables
from benchmarks.serve.checks import CHECKS
from benchmarks.serve.client import Client, RowError
from benchmarks.serve.results import Record, Results
from benchmarks.serve.server import QueuedServer
from benchmarks.serve.sides import Side
from benchmarks.serve.traffic import Traffic
from scripts.harness.server import ServerError

_IMPORT_SECONDS, _STEP_SECONDS = 600, 3600


@dataclass(frozen=True)
class Turn:
    side: Side
    rows: list[str]
    checks: list[str]
    traces: list[str]


@dataclass
class Run:
    model: str
    is_random: bool
    stock_site: Path | None
    traffic: Traffic
    results: Results
    path: Path
    deadline: float
    """By time.monotonic."""

    def serve(self, turns: list[Turn], scratch: Path) -> list[str]:
        """Returns what failed."""
        logs = self.path.with_name(f"{self.path.stem}-logs")
        logs.mkdir(exist_ok=True)
        servers, failures = [], []
        with contextlib.ExitStack() as stack:
            for number, turn in enumerate(turns, len(self.results.servers) + 1):
                log, folder = logs / f"{number}-{turn.side.label}.log", scratch / str(number)
                servers.append(QueuedServer(turn.side, self.model, self.stock_site, log, folder))
                stack.callback(servers[-1].stop)
            # Another's imports would take cores from a timed row, and maybe memory from its cache.
            until = time.monotonic() + self._left(_IMPORT_SECONDS)
            while any(server.is_importing() for server in servers) and time.monotonic() < until:
                time.sleep(0.2)
            for turn, server in zip(turns, servers, strict=True):
                record = self._new_record(turn.side, server.http.log)
                self._take_turn(turn, server, record)
                server.stop()
                self.results.write(self.path)
                failures += [
                    f"{turn.side.label}, {name}: {why} (see {server.http.log})"
                    for name, why in record["failures"].items()
                ]
        return failures

    def _left(self, most: float = _STEP_SECONDS) -> float:
        return min(most, self.deadline - time.monotonic())

    def _new_record(self, side: Side, log: Path) -> Record:
        record = {
            "side": side.name,
            "drafts": side.drafts,
            "date": datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
            "flags": side.flags,
            "variables": side.variables,
            "log": f"{log.parent.name}/{log.name}",
        }
        self.results.servers.append(record)
        record |= {part: {} for part in ("rows", "checks", "traces", "failures")}
        return record

    def _take_turn(self, turn: Turn, server: QueuedServer, record: Record) -> None:
        if self._left() <= 0:
            record["failures"]["start"] = "no time was left"
            return
        try:
            record |= server.take_turn(self._left())
        except ServerError as error:
            lines = str(error).splitlines()
            causes = [line for line in lines if "Error" in line or "error:" in line]
            _say(turn.side, "\n".join(causes[:6] or lines[-12:]))
            record["failures"]["start"] = lines[-1].partition(". Its whole log")[0]
            return
        asyncio.run(self._use(turn, server, record))

    async def _use(self, turn: Turn, server: QueuedServer, record: Record) -> None:
        async def step(name: str, work: Awaitable[Any]) -> Any:
            try:
                return await asyncio.wait_for(work, self._left() if server.is_running() else 0)
            except Exception as error:
                is_late = isinstance(error, asyncio.TimeoutError)
                why = "no time was left" if is_late else f"{type(error).__name__}: {error}"
                record["failures"][name] = why if server.is_running() else "the server had died"
                _say(turn.side, f"{name} failed: {record['failures'][name]}")
                return None

        async with contextlib.aclosing(Client(server.http.url)) as client:
            await step("warm-up", self._warm_up(turn, client, record))
            if record["failures"]:
                return
            if self.is_random:
                record["probe"] = await step("probe", rows.probe(client, self.traffic))
            for name in turn.rows:
                if row := await step(name, rows.measure(client, server, self.traffic.row(name))):
                    record["rows"][name] = row
                    _say(turn.side, f"{name}: {_brief(row)}")
                self.results.write(self.path)
            for name in turn.checks:
                if found := await step(name, CHECKS[name](client, server, self.traffic)):
                    record["checks"][name] = found
                    _say(turn.side, f"{name}: {found}")
                    if found["faults"]:
                        record["failures"][name] = "; ".join(found["faults"])
                self.results.write(self.path)
            record["graft"] = await step("/v1/graft", client.graft()) or record["graft"]
            # Last, because the profiler slows every later launch.
            for name in turn.traces:
                if trace := await step(f"trace {name}", rows.trace(client, self.traffic.row(name))):
                    record["traces"][name] = trace
                    print(tables.trace_text(f"{turn.side.label}, {name}", trace), flush=True)
                self.results.write(self.path)

    async def _warm_up(self, turn: Turn, client: Client, record: Record) -> None:
        start, (_, cache) = time.monotonic(), await client.metrics()
        tokens = cache.get("kv_cache_size_tokens", "")
        record["cache_tokens"] = int(tokens) if tokens.isdigit() else None
        record["graft"] = await client.graft()
        if turn.side.base == "ours" and not record["graft"]:
            raise RowError("this vLLM has no kit: run the stage script")
        if turn.side.base != "ours" and self.stock_site and record["graft"]:
            raise RowError(f"the server runs a kit, and not the vLLM in {self.stock_site}")
        if timed := turn.rows + turn.traces:
            await rows.warm_up(client, self.traffic, timed)
        record["warm_up_seconds"] = round(time.monotonic() - start, 1)
        text = "imports {import_seconds} s, load {load_seconds} s, warm-up {warm_up_seconds} s"
        text += ", {taken_mib} MiB of the card taken before it" * ("taken_mib" in record)
        _say(turn.side, f"{text.format(**record)}, {record['cache_tokens']} cache tokens")


def _brief(row: dict[str, Any]) -> str:
    text = f"{row['tokens_per_second']:.0f} tokens/s in {row['seconds']:.1f} s"
    return text + f", after {row['attempts']} attempts" * (row["attempts"] > 1)


def _say(side: Side, text: str) -> None:
    print(f"{side.label}: {text}", file=sys.stderr, flush=True)
