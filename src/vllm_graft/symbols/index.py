"""Finds a module or a symbol in a tree of sources, as importing it would."""

from __future__ import annotations

import ast
import builtins
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile

from vllm_graft.install.tree import Tree, is_folder
from vllm_graft.kit.reader import PACKAGE_DIR
from vllm_graft.runtime.layout import RUNTIME_DIR
from vllm_graft.runtime.seam import Symbol
from vllm_graft.symbols import syntax
from vllm_graft.symbols.lazy import lazy_names
from vllm_graft.symbols.syntax import dotted, text_of

# What the bases from outside vLLM give a class. Any other such base may give it anything.
_OUTSIDE_BASES = {
    **dict.fromkeys(("ABC", "Generic", "Protocol", "Struct"), ""),
    **dict.fromkeys(("Enum", "IntEnum"), "name value"),
    "NamedTuple": "_asdict _fields _replace count index",
    "Module": """__call__ _buffers _forward_hooks _forward_pre_hooks _modules _parameters add_module
        apply bfloat16 buffers children compile cpu cuda eval float get_buffer get_parameter
        get_submodule half load_state_dict modules named_buffers named_children named_modules
        named_parameters parameters register_buffer register_forward_hook register_forward_pre_hook
        register_module register_parameter requires_grad_ set_submodule state_dict to train
        training""",
}


@dataclass(frozen=True)
class Place:
    """A definition in `source`, or the whole of `module` if it has no node.

    One without a module is there, but cannot be read: it is compiled, or another package's.
    """

    module: str = ""
    path: str = ""
    source: bytes = b""
    node: ast.stmt | ast.expr | None = None


_UNREADABLE = [Place()]


class Index:
    """`extensions` holds, by path, the overrides that run a module of `tree` and add to it.

    `neighbours` are the other packages to search. `unparsed` collects the files that this
    Python cannot parse. All is taken to be in those.
    """

    def __init__(
        self,
        tree: Tree,
        extensions: Mapping[str, Sequence[bytes]] | None = None,
        neighbours: Iterable[str] = (),
    ) -> None:
        self.tree = tree
        self.unparsed: set[str] = set()
        self._extensions = extensions or {}
        self._packages = {"vllm", *(name for name in neighbours if is_folder(tree, name))}
        self._members: dict[tuple[Place, str], list[Place]] = {}
        self._sourceless: dict[str, dict[str, bool]] = {}

    def before(self, path: str, extension: bytes) -> Index:
        """As an extending override finds it, when it has added nothing yet."""
        earlier = list(takewhile(extension.__ne__, self._extensions.get(path, ())))
        return Index(self.tree, {**self._extensions, path: earlier}, self._packages - {"vllm"})

    def find(self, symbol: Symbol) -> list[Place]:
        """Its definitions under the first of its names that the tree has. Empty if it is gone."""
        return next(filter(None, (self._at(*home) for home in symbol.homes)), [])

    def find_exactly(self, symbol: Symbol) -> list[Place]:
        return self._at(*symbol.homes[0])

    def find_dotted(self, symbol: Symbol) -> list[Place]:
        """Also by a name without a colon, in which the module's name may end anywhere."""
        package, _, path = symbol.name.partition(".")
        return self.find_exactly(symbol) or ([] if ":" in symbol.name else self._at(package, path))

    def _at(self, module: str, path: str) -> list[Place]:
        return self.walk(self.module(module), filter(None, path.split(".")))

    def covers(self, module: str) -> bool:
        """Whether the package that this module would be in is searched."""
        return module.partition(".")[0] in self._packages

    def module(self, name: str) -> list[Place]:
        if not self.covers(name):
            return _UNREADABLE
        stem = name.replace(".", "/")
        for path in (f"{stem}/__init__.py", f"{stem}.py"):
            if (source := self._read(path)) is not None:
                return [Place(name, path, s) for s in (source, *self._extensions.get(path, ()))]
        is_compiled = self._compiled_and_folders(stem.partition("/")[0]).get(stem)
        return [] if is_compiled is None else _UNREADABLE if is_compiled else [Place(name)]

    def walk(self, places: list[Place], names: Iterable[str]) -> list[Place]:
        for name in names:
            # `X = None` beside a class is a stand-in for where the class cannot be imported.
            owners = [place for place in places if is_namespace(place)] or places
            places = [found for owner in owners for found in self._member(owner, name)]
        return places

    def _read(self, path: str) -> bytes | None:
        if path.startswith(f"{RUNTIME_DIR}/"):
            ours = PACKAGE_DIR / "runtime" / path.removeprefix(f"{RUNTIME_DIR}/")
            return ours.read_bytes() if ours.is_file() else None
        file = self.tree.read(path)
        return file.data if file else None

    def _compiled_and_folders(self, package: str) -> dict[str, bool]:
        """Modules without a source, by their path without a suffix: True for a compiled one."""
        if package in self._sourceless:
            return self._sourceless[package]
        found = self._sourceless[package] = {}
        for path in self.tree.paths(package):
            folder, _, name = path.rpartition("/")
            if name.endswith(".so"):
                found[f"{folder}/{name.partition('.')[0]}"] = True
            while name.endswith((".py", ".so")) and folder and folder not in found:
                found[folder], folder = False, folder.rpartition("/")[0]
        return found

    def _member(self, owner: Place, name: str) -> list[Place]:
        if not owner.module:
            return _UNREADABLE
        if (owner, name) not in self._members:
            # Modules import from each other in circles.
            self._members[owner, name] = []
            if owner.node is None:
                found = self._in_module(owner, name) or self.module(f"{owner.module}.{name}")
            elif isinstance(owner.node, ast.ClassDef):
                found = self._in_class(owner, owner.node, name)
            else:
                found = self._in_value(owner, name)
            self._members[owner, name] = list(dict.fromkeys(found))
        return self._members[owner, name]

    def _in_module(self, owner: Place, name: str) -> list[Place]:
        if (module := syntax.parse(owner.source)) is None:
            self.unparsed.add(owner.path)
            return _UNREADABLE
        bound = syntax.module_bindings(module)
        if name in bound:
            return [found for s in bound[name] for found in self._followed(owner, s, name)]
        if name in ("__file__", "__name__", "__doc__", "__path__", "__spec__", "__dict__"):
            return _UNREADABLE
        for star in bound.get("*", ()):
            assert isinstance(star, ast.ImportFrom)
            origins = self.module(syntax.imported_module(star, owner.path))
            if found := self.walk([o for o in origins if _exports(o, name)], [name]):
                return found
        return self._lazily(owner, module, name) if "__getattr__" in bound else []

    def _lazily(self, owner: Place, module: ast.Module, name: str) -> list[Place]:
        names = lazy_names(module)
        if names is None or name not in names:
            return self.module(f"{owner.module}.{name}") or (_UNREADABLE if names is None else [])
        entry = names[name]
        home, _, attribute = text_of(entry).partition(":")
        if home.startswith((".", "vllm.")) and not home.startswith(".."):
            home = owner.module + home if home.startswith(".") else home
            return self.walk(self.module(home), [attribute or name])
        if not text_of(entry):
            return [Place(owner.module, owner.path, owner.source, entry)]
        # What it serves is imported inside `__getattr__`, or announced to type checkers.
        hints = [s for s in syntax.statements(module.body, deep=True) if name in _hinted(s)]
        return [f for s in hints for f in self._followed(owner, s, name)] if hints else _UNREADABLE

    def _followed(self, owner: Place, statement: ast.stmt, name: str) -> list[Place]:
        """What a statement binds to the name, through imports and plain aliases."""
        if isinstance(statement, ast.Import | ast.ImportFrom):
            alias = next(a for a in statement.names if syntax.bound_name(a) == name)
            if isinstance(statement, ast.Import):
                return self.module(alias.name if alias.asname else name)
            origin = syntax.imported_module(statement, owner.path)
            if origin == owner.module and (submodule := self.module(f"{origin}.{alias.name}")):
                return submodule
            return self.walk(self.module(origin), [alias.name])
        here = [Place(owner.module, owner.path, owner.source, statement)]
        if isinstance(statement, ast.Assign) and dotted(statement.value) not in ("", name):
            return self._named(owner, statement.value) or here
        return here

    def _named(self, within: Place, expression: ast.expr | None) -> list[Place]:
        """What `a.b`, `a.b[T]` or `"a"` stands for in a module."""
        if isinstance(expression, ast.Subscript):
            expression = expression.value
        name = dotted(expression) or text_of(expression)
        return self.walk(self.module(within.module), name.split(".")) if name else []

    def _in_class(self, owner: Place, definition: ast.ClassDef, name: str) -> list[Place]:
        own = syntax.class_bindings(definition).get(name, ())
        found = [Place(owner.module, owner.path, owner.source, statement) for statement in own]
        found = found or self.walk(self.module(owner.module), [f"{definition.name}.{name}"])
        found = [place for place in found if place.module]
        return found or next(filter(None, self._inherited(owner, definition, name)), [])

    def _inherited(
        self, owner: Place, definition: ast.ClassDef, name: str
    ) -> Iterator[list[Place]]:
        outside = ["object"]
        for base in definition.bases:
            named = self._named(owner, base)
            classes = [place for place in named if isinstance(place.node, ast.ClassDef)]
            if classes:
                yield self.walk(classes, [name])
            else:
                outside.append(dotted(getattr(base, "value", None) if _is_generic(base) else base))
        for last_name in (base_name.rpartition(".")[2] for base_name in outside):
            known = _OUTSIDE_BASES.get(last_name)
            if hasattr(builtins, last_name):
                known = " ".join(dir(getattr(builtins, last_name)))
            if known is None or name in known.split():
                yield _UNREADABLE

    def _in_value(self, owner: Place, name: str) -> list[Place]:
        """An instance has what its class has, where an annotation or a call names the class."""
        kind = getattr(owner.node, "annotation", None)
        kind = kind or getattr(getattr(owner.node, "value", None), "func", None)
        classes = [p for p in self._named(owner, kind) if isinstance(p.node, ast.ClassDef)]
        return self.walk(classes, [name]) if classes else _UNREADABLE


def is_namespace(place: Place) -> bool:
    """Whether it is a module or a class, whose source lists its members."""
    return bool(place.module) and (place.node is None or isinstance(place.node, ast.ClassDef))


def _is_generic(base: ast.expr) -> bool:
    return isinstance(base, ast.Subscript)


def _hinted(statement: ast.stmt) -> Iterable[str]:
    return (
        syntax.bindings([statement])
        if isinstance(statement, ast.ImportFrom | ast.AnnAssign)
        else ()
    )


def _exports(origin: Place, name: str) -> bool:
    """Whether a star import of the module would try to give this name."""
    module = syntax.parse(origin.source)
    listings = syntax.module_bindings(module).get("__all__", []) if module else []
    listed = getattr(listings[0], "value", None) if len(listings) == 1 else None
    if isinstance(listed, ast.List | ast.Tuple) and all(map(text_of, listed.elts)):
        return name in map(text_of, listed.elts)
    return bool(listings) or not name.startswith("_")
