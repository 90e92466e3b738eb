"""Lists what a kit takes from vLLM and a release lacks. It changes nothing, and imports no vLLM."""

import argparse
import sys
from pathlib import Path

from vllm_graft.authoring.stock import Release, open_release
from vllm_graft.cli.output import Output
from vllm_graft.errors import GraftError
from vllm_graft.install import install_at
from vllm_graft.install.operations import reading
from vllm_graft.kit import default_kit
from vllm_graft.kit.stack import read_stack
from vllm_graft.symbols.seam import missing_symbols


def _opened(source: str, output: Output) -> Release:
    """An install as `apply` takes it. A vendor may have edited its files, and there is no index."""
    if not Path(source).is_dir():
        return open_release(source, output.status, output.warn)
    install = install_at(Path(source))
    with reading(install, output.warn) as stock:
        return Release(install.release, source, output.status, stock)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("vllm", help="a release, a wheel, or the folder that holds vllm/")
    parser.add_argument("--kit", action="append", help="may be repeated, as for graft")
    options = parser.parse_args()
    output = Output(as_json=False)
    try:
        release = _opened(options.vllm, output)
        stack = read_stack(options.kit or [default_kit()])
        if problems := missing_symbols(stack, release.tree, release.name, output.warn):
            raise GraftError(*problems)
    except GraftError as error:
        output.failure(error.problems)
        sys.exit(error.exit_code)
    output.line(f"vLLM {release.name} has every symbol that the kit takes from it")


if __name__ == "__main__":
    main()
