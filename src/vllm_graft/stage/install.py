"""Finds the install that the stage script works on, and makes it that script's alone."""

import argparse
import fcntl
import sys
from pathlib import Path

from vllm_graft.cli.output import Output
from vllm_graft.errors import GraftError
from vllm_graft.install import Install, find_install, install_at, operations, transaction


def claim(install: Install, descriptor: int, output: Output) -> None:
    """The lock on `descriptor` lasts as long as the script keeps that open."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        output.warn(f"waiting for another run of the stage script on {install.site}")
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    with operations.lock(install, output.warn, shared=False):
        if transaction.is_interrupted(install.site):
            output.warn("recovering from an interrupted run")
            transaction.recover(install.site, force=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--site", type=Path)
    parser.add_argument("--claim", type=int, metavar="FD", help="and print the release instead")
    options, output = parser.parse_args(), Output(as_json=False)
    try:
        install = install_at(options.site) if options.site else find_install()
        if options.claim is not None:
            claim(install, options.claim, output)
    except GraftError as error:
        output.failure(error.problems)
        sys.exit(error.exit_code)
    except OSError as error:
        sys.exit(f"error: {error}")
    print(install.site if options.claim is None else install.release)


if __name__ == "__main__":
    main()
