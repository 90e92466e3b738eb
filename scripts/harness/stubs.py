"""Gives a small stand-in for vLLM's files an empty definition of all that our runtime needs."""

from vllm_graft.symbols.ours import runtime_needs

Names = dict[str, "Names"]


def with_runtime_symbols(stock: dict[str, str]) -> dict[str, str]:
    modules: Names = {}
    for need in runtime_needs():
        for symbol in (need.symbol, *need.symbol.members()):
            module, path = symbol.homes[0]
            if module.startswith("vllm.") and not module.startswith("vllm._graft"):
                names = modules.setdefault(module, {})
                for name in filter(None, path.split(".")):
                    names = names.setdefault(name, {})
    files = dict(stock)
    for module, names in modules.items():
        is_package = any(other.startswith(f"{module}.") for other in modules)
        path = module.replace(".", "/") + ".py"
        if is_package or path.replace(".py", "/__init__.py") in files:
            path = path.replace(".py", "/__init__.py")
        # First, so that the small vLLM's own definitions win.
        files[path] = _source(names, "") + files.get(path, "")
    return files


def _source(names: Names, indent: str) -> str:
    return "".join(
        f"{indent}class {name}:\n{_source(inner, indent + '    ')}"
        if inner
        else f"{indent}def {name}(*args, **options): ...\n"
        for name, inner in names.items()
    )
