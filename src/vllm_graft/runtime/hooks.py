"""The import hook: loads the kit's modules from checked source, and runs callbacks on vLLM's."""

import functools
import inspect
import logging
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, cast

from .identity import SITE, installed_kit, read_verified

Callback = Callable[[ModuleType], None]

_callbacks: dict[str, list[Callback]] = {}


class _CheckedLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        # Never from bytecode, which Python trusts on a matching time and size, or on nothing.
        source = read_verified(installed_kit().modules[self.name])
        return compile(source, self.path, "exec", dont_inherit=True)


class _NotifyingLoader:
    def __init__(self, name: str, loader: Any) -> None:
        self._name, self._loader = name, loader

    def __getattr__(self, attribute: str) -> Any:
        return getattr(self._loader, attribute)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        for callback in _callbacks[self._name]:
            callback(module)


class _Finder:
    """Leaves the finding to the other finders, so that vendors' import hooks keep working."""

    def __init__(self) -> None:
        self._managed = installed_kit().modules
        self._finding: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in self._finding or (name not in _callbacks and name not in self._managed):
            return None
        self._finding.add(name)  # Another hook may ask every finder too.
        try:
            later = sys.meta_path[sys.meta_path.index(self) + 1 :]
            finders = (finder for finder in later if hasattr(finder, "find_spec"))
            spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            self._finding.discard(name)
        if spec is None or spec.origin is None:
            return spec
        managed = self._managed.get(name)
        is_ours = managed is not None and Path(spec.origin).absolute() == SITE / managed
        if is_ours and type(spec.loader) is SourceFileLoader:
            spec.loader = _CheckedLoader(name, spec.origin)
        elif is_ours:
            read_verified(self._managed[name])
        if name in _callbacks:
            spec.loader = cast(Any, _NotifyingLoader(name, spec.loader))
        return spec


@functools.cache
def watch_imports() -> None:
    sys.meta_path.insert(0, _Finder())


def after_import(name: str, callback: Callback) -> None:
    """Call `callback(module)` whenever the module `name` is loaded, and now if it already is."""
    callbacks = _callbacks.setdefault(name, [])
    if callback in callbacks:
        return
    callbacks.append(callback)
    if name in sys.modules:
        callback(sys.modules[name])


def around(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Send calls of a class's or module's function to `wrapper(stock, ...)`, once."""
    stock = getattr(owner, name, None)
    if stock is None:
        message = "graft: this vLLM has no %s.%s, so the kit is not checked there"
        logging.getLogger("vllm.graft").warning(message, owner.__name__, name)
        return
    wrappers = getattr(stock, "graft_wrappers", ())
    if wrapper in wrappers:
        return

    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(stock, *args, **kwargs)

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        return await wrapper(stock, *args, **kwargs)

    chosen = call_async if inspect.iscoroutinefunction(stock) else call
    functools.update_wrapper(chosen, stock)
    vars(chosen)["graft_wrappers"] = (*wrappers, wrapper)
    is_static = isinstance(inspect.getattr_static(owner, name, None), staticmethod)
    setattr(owner, name, staticmethod(chosen) if is_static else chosen)
