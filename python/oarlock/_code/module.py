"""A first-party module's top-level statements, by the names that they bind."""

import ast
import contextlib
import copy
import functools
import warnings
from collections.abc import Iterator
from importlib.util import resolve_name

from oarlock._code.scan import Scan, scan

# Their decorators do not enter what they decorate in a registry.
_INERT_PACKAGES = {
    "oarlock",
    "abc",
    "contextlib",
    "dataclasses",
    "enum",
    "functools",
    "typing",
    "typing_extensions",
}
_INERT_OF_TORCH = {"no_grad", "inference_mode"}
_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


def _last_name(node: ast.expr) -> str:
    node = node.func if isinstance(node, ast.Call) else node
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", "")


def _at_top_level(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    if not isinstance(node, _Definition | ast.Lambda):
        for child in ast.iter_child_nodes(node):
            yield from _at_top_level(child)


def is_main_test(node: ast.AST) -> bool:
    """`__name__ == "__main__"`, either way round."""
    if not (isinstance(node, ast.Compare) and [type(op) for op in node.ops] == [ast.Eq]):
        return False
    sides = {
        getattr(side, "id", None) or repr(getattr(side, "value", None))
        for side in (node.left, *node.comparators)
    }
    return sides == {"__name__", "'__main__'"}


class Statement:
    def __init__(self, node: ast.stmt, options: list[ast.expr]) -> None:
        """`options` are those of its decorators that are Oarlock's."""
        self.node = node
        self._options = options
        is_function = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
        self.kind = "function" if is_function else "class" if isinstance(node, ast.ClassDef) else "constant"
        self._scans: dict[bool, Scan] = {}

    @functools.cached_property
    def has_set(self) -> bool:
        """What is made from a set may have another order in each process."""
        return any(isinstance(each, ast.Set | ast.SetComp) for each in ast.walk(self.node))

    def scan(self, with_options: bool) -> Scan:
        """A task's `retries` and the like are left out where the options that matter are known otherwise."""
        if with_options not in self._scans:
            node = copy.copy(self.node)
            if isinstance(node, ast.FunctionDef) and not with_options:
                node.decorator_list = [each for each in node.decorator_list if each not in self._options]
            with warnings.catch_warnings(action="ignore"):
                # Without the module's `__future__` imports, so that hints count as uses.
                self._scans[with_options] = scan(
                    compile(ast.Module([node], []), "", "exec", dont_inherit=True)
                )
        return self._scans[with_options]


class Module:
    def __init__(self, source: bytes, package: str) -> None:
        self.package = package
        self.binders: dict[str, list[Statement]] = {}
        # They count for whoever imports the module.
        self.effects: list[Statement] = []
        # By the name that an import binds: each a module, and a name in it or None.
        self.aliases: dict[str, list[tuple[str, str | None]]] = {}
        self.stars: list[str] = []
        # The first and last line of each statement that only matters through the name that it binds.
        self.lines: list[tuple[int, int, str]] = []
        self.imports: list[str] = []
        with warnings.catch_warnings(action="ignore"):
            statements = ast.parse(source).body
        for node in statements:
            for each in node.orelse if isinstance(node, ast.If) and is_main_test(node.test) else [node]:
                self._add(each)

    def _package_of(self, node: ast.expr) -> str | None:
        """The library from which a decorator or a called function was imported."""
        while isinstance(node, ast.Call | ast.Attribute):
            node = node.func if isinstance(node, ast.Call) else node.value
        homes = self.aliases.get(getattr(node, "id", ""))
        return homes[-1][0].partition(".")[0] if homes else None

    def _only_binds(self, node: ast.stmt) -> bool:
        """Nothing is different for its having run, unless something uses the names that it binds."""
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                packages = ((self._package_of(each), _last_name(each)) for each in node.decorator_list)
                are_inert = (
                    home in _INERT_PACKAGES or (home == "torch" and name in _INERT_OF_TORCH)
                    for home, name in packages
                )
                return all(are_inert) and not getattr(node, "keywords", ())
            case ast.Assign([ast.Name()], value) | ast.AnnAssign(ast.Name(), _, ast.expr() as value):
                is_ours = isinstance(value, ast.Call) and (
                    self._package_of(value) == "oarlock" or _last_name(value) == "options"
                )
                return is_ours or not any(isinstance(each, ast.Call) for each in _at_top_level(value))
        return False

    def _add(self, node: ast.stmt) -> None:
        statement = Statement(
            node,
            [each for each in getattr(node, "decorator_list", ()) if self._package_of(each) == "oarlock"],
        )
        match node:
            case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)):
                self.lines.append((node.lineno, node.end_lineno or node.lineno, name))
            case ast.FunctionDef(name) | ast.ClassDef(name) if self._only_binds(node):
                self.lines.append(
                    (
                        min(each.lineno for each in (node, *node.decorator_list)),
                        node.end_lineno or node.lineno,
                        name,
                    )
                )
        for part in _at_top_level(node):
            if isinstance(part, ast.Import | ast.ImportFrom):
                with contextlib.suppress(ImportError):
                    self._add_import(part)
            elif isinstance(part, _Definition):
                self.binders.setdefault(part.name, []).append(statement)
            elif isinstance(part, ast.Name) and not isinstance(part.ctx, ast.Load):
                self.binders.setdefault(part.id, []).append(statement)
        is_doc = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        if not (is_doc or isinstance(node, ast.Import | ast.ImportFrom) or self._only_binds(node)):
            self.effects.append(statement)

    def _add_import(self, node: ast.Import | ast.ImportFrom) -> None:
        for alias in node.names:
            if isinstance(node, ast.Import):
                top = alias.name.partition(".")[0]
                self.imports.append(alias.name)
                self.aliases.setdefault(alias.asname or top, []).append(
                    (alias.name if alias.asname else top, None)
                )
                continue
            module = resolve_name("." * node.level + (node.module or ""), self.package)
            self.imports += [module, f"{module}.{alias.name}"]
            if alias.name == "*":
                self.stars.append(module)
            else:
                self.aliases.setdefault(alias.asname or alias.name, []).append((module, alias.name))


@functools.lru_cache(maxsize=4096)
def parse(source: bytes, package: str) -> Module:
    return Module(source, package)
