"""Puts a server under load, and exits 1 if a request fails, a log-probability is NaN, memory
grows or nothing is preempted."""

import argparse
import dataclasses
import functools
import json
import sys
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

import openai
import psutil

from benchmarks.load import servers
from benchmarks.load.driver import drive, resident_bytes
from benchmarks.load.report import MAX_GROWTH_MIB, Report
from benchmarks.load.traffic import MIN_REQUESTS, Load
from scripts.harness import host
from scripts.harness.server import ServerError

_URL_LOAD = dataclasses.replace(servers.FULL_LOAD, vocabulary=256)
_LOADS = {"tiny": servers.TINY_LOAD, "full": servers.FULL_LOAD, None: _URL_LOAD}
_SIZES = {
    "requests": "how many to send",
    "concurrency": "how many at a time, in the crowded half of each round",
    "max_prompt": "tokens in the longest prompt",
    "max_output": "tokens in the longest output",
    "vocabulary": "prompts are token ids below this",
    "max_image": "with --url: also send images, of up to so many pixels square",
}


def _parse(arguments: list[str] | None) -> tuple[argparse.Namespace, Load]:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.load", description=__doc__)
    target = parser.add_mutually_exclusive_group(required=True)
    target.add_argument("--url", help="a running server with no other clients")
    target.add_argument(
        "--serve",
        choices=["tiny", "full"],
        help="start one. tiny: two layers on a CPU; full: 40 in FP8 with MTP, on a Hopper GPU",
    )
    add = parser.add_argument
    add("--pid", type=int, help="with --url: count the memory of this process and its descendants")
    for name, meaning in _SIZES.items():
        add(f"--{name.replace('_', '-')}", type=int, metavar="N", help=meaning)
    add("--seed", type=int, default=0)
    add("--max-growth-mib", type=float, default=MAX_GROWTH_MIB, metavar="MIB")
    add("--json", type=Path, metavar="FILE", help="also write every figure here")
    options = parser.parse_args(arguments)

    given = {name: size for name in _SIZES if (size := getattr(options, name)) is not None}
    load = dataclasses.replace(_LOADS[options.serve], seed=options.seed, **given)
    if min(given.values(), default=1) < 1 or load.requests < MIN_REQUESTS:
        parser.error(f"sizes must be positive, and --requests at least {MIN_REQUESTS}")
    if options.url is not None and urlsplit(options.url).scheme not in ("http", "https"):
        parser.error(f"--url {options.url!r} is not an http or https address")
    if options.pid is not None and (options.serve or not psutil.pid_exists(options.pid)):
        parser.error("--pid goes with --url, and names a process on this machine")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"--json: {options.json.parent} is not a folder")
    return options, load


def _run(options: argparse.Namespace, load: Load) -> Report:
    if options.url:
        gauges = {"host": functools.partial(resident_bytes, options.pid)} if options.pid else {}
        return drive(options.url, load, gauges)
    start, device, needs = {
        "tiny": (servers.tiny_server, "cpu", "the CPU: set CUDA_VISIBLE_DEVICES to nothing"),
        "full": (servers.full_server, "hopper", "a Hopper GPU (H100 or H200), and none was found"),
    }[options.serve]
    if host.device() != device:
        raise ServerError(f"--serve {options.serve} needs {needs}")
    host.configure_environment()
    folder = Path(tempfile.mkdtemp(prefix="graft-load-"))
    print(f"The server's log is {folder / 'serve.log'}", file=sys.stderr)
    with start(folder) as (server, gauges):
        return drive(server.url, load, gauges)


def main(arguments: list[str] | None = None) -> int:
    options, load = _parse(arguments)
    try:
        report = _run(options, load)
    except openai.APIError as error:
        sys.exit(f"error: {error.request.url}: {error}")
    except (ServerError, ValueError) as error:
        sys.exit(f"error: {error}")
    faults = report.faults(options.max_growth_mib)
    print(report, *(f"FAULT: {fault}" for fault in faults), sep="\n")
    if options.json:
        options.json.write_text(json.dumps(dataclasses.asdict(report) | {"faults": faults}))
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
