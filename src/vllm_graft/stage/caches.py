"""Bakes the compile cache that needs no GPU, if the target has one on this release.

The Dockerfile first runs this with --unsealed, before the kit and the rest of the package are
copied in. Up to the sealing it may import only what is copied by then.
"""

import argparse
import importlib.util
import sys
from pathlib import Path

from vllm_graft.caches import bake
from vllm_graft.caches.absent_gpu import CAPABILITY, MULTIPROCESSORS
from vllm_graft.kernels.build import BuildError
from vllm_graft.runtime.caches import MANIFEST, VARIABLE, Gpu, Manifest, caches_folder, size_of
from vllm_graft.stage.targets import TargetError, find_target


def baked_name(release: str) -> str:
    return f"baked-{release}"


def bake_cache(target: str, release: str, site: Path, recipe: Path, sealed: bool) -> str:
    entry = find_target(target, release)
    if not (entry.kernels and (entry.bakes or recipe.exists())):
        return f"the target {target} has nothing to bake on vLLM {release}"
    folder = caches_folder(site)
    if folder is None:
        return f"{VARIABLE} turns the caches off"
    if not recipe.exists():
        raise BuildError(
            f"there is no recipe to bake for vLLM {release}: {recipe} does not exist. Add it, or "
            "build without baking: leave out --precompile, or pass --build-arg PRECOMPILE=0."
        )
    cache = folder / baked_name(release)
    (cache / MANIFEST).unlink(missing_ok=True)
    if not sealed:
        bake.bake(recipe, cache)
    else:
        from vllm_graft.runtime.identity import verify_tree

        kit = verify_tree(site)
        bake.bake(recipe, cache, kit.modules)
        hopper = Gpu(".".join(map(str, CAPABILITY)))
        Manifest(kit.digest, kit.release, hopper, MULTIPROCESSORS).seal(cache)
    return f"{cache}: {size_of(cache) / 1e6:.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--target", required=True)
    add("--release", required=True)
    add("--recipe", type=Path, metavar="FILE", help="default: the release's")
    add("--unsealed", action="store_true", help="on stock vLLM: compile, for a later run to seal")
    options = parser.parse_args()
    vllm = importlib.util.find_spec("vllm")
    if vllm is None or vllm.origin is None:
        sys.exit(f"error: {sys.executable} finds no vLLM")
    if options.recipe and not options.recipe.is_file():
        parser.error(f"there is no file {options.recipe}")
    site, recipe = Path(vllm.origin).parents[1], options.recipe or bake.recipe_for(options.release)
    if not (options.unsealed or (site / "vllm/_graft").is_dir()):
        sys.exit(f"error: the vLLM in {site} holds no kit, so it would not use a cache")
    try:
        print(bake_cache(options.target, options.release, site, recipe, not options.unsealed))
    except (TargetError, BuildError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
