"""Computes the image's kit digest before a build, and checks the labels during it."""

import argparse
import sys

from vllm_graft.errors import GraftError
from vllm_graft.install import find_install
from vllm_graft.kit import kit_digest
from vllm_graft.runtime.identity import verify_tree


def check(release: str, digest: str) -> None:
    installed = verify_tree(find_install().site)
    if release != installed.release:
        sys.exit(
            f"error: the image would be labelled vLLM {release}, and its base holds "
            f"{installed.release}. Pass --build-arg VLLM_VERSION={installed.release}, "
            f"or VLLM={installed.release} to make."
        )
    if not digest:
        print(f"warning: the digest label is empty. Pass --build-arg KIT_DIGEST={installed.digest}")
    elif digest != installed.digest:
        sys.exit(
            f"error: the image would be labelled {digest}, and it holds the kit {installed.digest}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    computing = commands.add_parser("digest", help="print the digest of kits on a release")
    computing.add_argument("kit", nargs="+")
    computing.add_argument("release")
    checking = commands.add_parser("check", help="fail unless the labels describe the install")
    checking.add_argument("--release", required=True)
    checking.add_argument("--digest", required=True)
    options = parser.parse_args()
    try:
        if options.command == "digest":
            print(kit_digest(options.kit, options.release))
        else:
            check(options.release, options.digest)
    except GraftError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
