"""The first-party code and constants that a task can reach in imported modules.

It follows names through the snapshot's source, and errs towards too much. What a job reaches all the
same, as through a name in a config file, is noticed as it runs: see `oarlock._rank.sources`.
"""

import ast
import sys
import types
from collections.abc import Iterable
from typing import Any

from oarlock._code import constants
from oarlock._code.module import Module, Statement, parse
from oarlock._code.scan import FINDS_SUBCLASSES, WHOLE, Use
from oarlock._code.snapshot import Snapshot
from oarlock._task import Runnable
from oarlock._values.contents import Contents
from oarlock._values.digest import Digester, digest_of

_OWN_GLOBALS = {"globals", "eval", "exec"}


def _state(value: Any) -> object:
    """What a definition got from running, which its source does not show."""
    if isinstance(value, Runnable):
        return value._key_options(), _state(value.fn)
    if isinstance(value, types.FunctionType):
        return value.__defaults__, value.__kwdefaults__
    if isinstance(value, type):
        members = vars(value).items()
        return {
            name: each for name, each in members if not name.startswith("_") and not hasattr(each, "__get__")
        }
    return None


class Reached:
    """`parts` are digests by name, `names` what was reached of each module, and `libraries` those that it imports."""

    def __init__(self, snapshot: Snapshot, contents: Contents, uses: Iterable[Use]) -> None:
        self.parts: dict[str, str] = {}
        self.names: dict[str, list[str]] = {}
        self.libraries: set[str] = set()
        self._snapshot = snapshot
        self._contents = contents
        self._modules: dict[str, Module | None] = {}
        self._waiting = set(uses)
        done: set[Use] = set()
        while waiting := self._waiting - done:
            done |= waiting
            # Modules first, since a submodule is followed only if something imports it.
            for use in waiting:
                self._load(use.module)
            for use in waiting:
                self._follow(use)
            if any(use.names & FINDS_SUBCLASSES for use in done):
                self._waiting.update(self._subclasses())
        self.lines = {name: module.lines for name in self.names if (module := self._modules[name])}
        self.constants = sorted(self._steady_constants())

    def _steady_constants(self) -> Iterable[tuple[str, str]]:
        for home, names in self.names.items():
            module, live = self._modules[home], getattr(sys.modules.get(home), "__dict__", {})
            if module and live and constants.is_as_imported(live.get("__file__") or ""):
                for name in names:
                    is_constant = (
                        name in live
                        and name in module.binders
                        and module.binders[name][-1].kind == "constant"
                    )
                    if (
                        is_constant
                        and not name.startswith("_")
                        and constants.is_steady(self._modules, home, name, set())
                    ):
                        yield home, name

    def _subclasses(self) -> Iterable[Use]:
        for name, module in self._modules.items():
            for bound, statements in module.binders.items() if module else ():
                if any(isinstance(each.node, ast.ClassDef) and each.node.bases for each in statements):
                    yield Use(name, bound, frozenset())

    def _load(self, name: str) -> Module | None:
        if name in self._modules:
            return self._modules[name]
        self._modules[name] = None
        if not (spec := self._snapshot.find(name)):
            return None
        parent, _, own = name.rpartition(".")
        if parent:
            self._load(parent)
        is_source = spec.origin is not None and spec.origin.endswith(".py")
        try:
            source = self._snapshot.read(spec.origin) if is_source and spec.origin else b""
            module = parse(source, parent if spec.submodule_search_locations is None else name)
        except (OSError, SyntaxError, ValueError):
            # A job that imports it fails, or notes the whole file.
            return None
        self._modules[name] = module
        if is_source:
            self.names[name] = []
        if parent:
            self._waiting.update(
                Use(name, None, use.names)
                for use in list(self._waiting)
                if use.module == parent and own in use.names
            )
        for imported in module.imports:
            self._load(imported)
        packages = sorted({each for each in module.imports if "." not in each or self._modules[each]})
        texts = [self._visit(name, module, statement, True) for statement in module.effects]
        self.parts[f"top level of {name}"] = digest_of(repr((packages, texts)))
        return module

    def _visit(self, name: str, module: Module, statement: Statement, with_options: bool) -> str:
        code = statement.scan(with_options)
        self._waiting.update(code.uses(module.package))
        self._waiting.update(Use(name, each, code.names) for each in code.globals)
        if code.globals & _OWN_GLOBALS:
            self._waiting.add(Use(name, None, WHOLE))
        return code.digest

    def _follow(self, use: Use) -> None:
        if not (module := self._modules[use.module]):
            package = use.module.partition(".")[0]
            if package not in sys.stdlib_module_names and not self._snapshot.find(package):
                self.libraries.add(package)
        elif use.name is None:
            bound = module.binders.keys() | module.aliases.keys()
            wanted = {*bound, *use.names} if use.names & WHOLE else use.names
            is_there = (
                name
                for name in wanted
                if name in bound or module.stars or self._modules.get(f"{use.module}.{name}")
            )
            self._waiting.update(Use(use.module, name, use.names) for name in is_there)
            self._waiting.update(Use(star, None, use.names) for star in module.stars)
        else:
            self._waiting.update(Use(star, use.name, use.names) for star in module.stars)
            self._waiting.update(
                Use(home, name, use.names) for home, name in module.aliases.get(use.name, ())
            )
            is_bound = use.name in module.binders
            submodule = f"{use.module}.{use.name}"
            if self._modules.get(submodule) or (
                not is_bound and use.name in use.names and self._load(submodule)
            ):
                self._waiting.add(Use(submodule, None, use.names))
            if use.name not in self.names.get(use.module, [use.name]):
                self.names[use.module].append(use.name)
                self._add(use.module, module, use.name)

    def _add(self, home: str, module: Module, name: str) -> None:
        if name in module.aliases:
            self.parts[f"import of {name} in {home}"] = digest_of(repr(module.aliases[name]))
        statements = module.binders.get(name)
        live = getattr(sys.modules.get(home), "__dict__", {})
        if not statements:
            return
        texts = [self._visit(home, module, statement, name not in live) for statement in statements]
        if name in live:
            # Such as a constant that was read from a file or a variable.
            digester = Digester(self._contents)
            is_plain = statements[-1].kind == "constant"
            texts += [digester.digest([live[name]] if is_plain else _state(live[name])), repr(digester.parts)]
            self._waiting |= digester.uses
        self.parts[f"{statements[-1].kind} {home}.{name}"] = digest_of(repr(texts))
