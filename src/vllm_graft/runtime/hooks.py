"""The import hook: loads the kit's modules from checked source, and runs callbacks on vLLM's."""

import functools
import inspect
import logging
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from .identity import SITE, installed_kit, read_verified

Callback = Callable[[ModuleType], None]

_callbacks: dict[str, list[Callback]] = {}


class _Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType | None:
        path = installed_kit().modules.get(fullname)
        if path is None or Path(self.path).absolute() != SITE / path:
            return super().get_code(fullname)
        # Never from bytecode, which Python trusts on a matching time and size, or on nothing.
        return compile(read_verified(path), self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        for callback in _callbacks.get(self.name, ()):
            callback(module)


class _Finder:
    def __init__(self) -> None:
        self._managed = installed_kit().modules

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _callbacks and name not in self._managed:
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec is not None and type(spec.loader) is SourceFileLoader:
            spec.loader = _Loader(name, spec.loader.path)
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
    """Send calls of a class's or module's function to `wrapper(stock, ...)`."""
    stock = getattr(owner, name, None)
    if stock is None:
        message = "graft: this vLLM has no %s.%s, so the kit is not checked there"
        logging.getLogger("vllm.graft").warning(message, owner.__name__, name)
        return

    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(stock, *args, **kwargs)

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        return await wrapper(stock, *args, **kwargs)

    chosen = call_async if inspect.iscoroutinefunction(stock) else call
    setattr(owner, name, functools.wraps(stock)(chosen))
