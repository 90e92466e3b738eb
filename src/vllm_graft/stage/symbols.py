"""Lists what a kit takes from vLLM and a release lacks. It changes nothing, and imports no vLLM."""

import argparse
import sys
from pathlib import Path

from vllm_graft.authoring.stock import open_release
from vllm_graft.cli.output import Output
from vllm_graft.errors import GraftError
from vllm_graft.kit import default_kit, read_kit
from vllm_graft.symbols.seam import missing_symbols


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("vllm", help="a release, a wheel, or the folder that holds vllm/")
    parser.add_argument("--kit", type=Path, default=default_kit())
    options = parser.parse_args()
    output = Output(as_json=False)
    try:
        release = open_release(options.vllm, output.status, output.warn)
        changes = read_kit(options.kit).changes_for(release.name)
        if problems := missing_symbols(changes, release.tree, release.name, output.warn):
            raise GraftError(*problems)
    except GraftError as error:
        output.failure(error.problems)
        sys.exit(error.exit_code)
    output.line(f"vLLM {release.name} has every symbol that the kit takes from it")


if __name__ == "__main__":
    main()
