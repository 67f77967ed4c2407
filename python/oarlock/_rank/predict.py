"""Reads the program's source, without running it, for the libraries that it is sure to import.

It follows the program as it will run: through its own modules and the functions that it calls. It
stops at the first thing whose effect on a later import it cannot work out. This is Python because
only the interpreter knows its own grammar and where its finders look.
"""

import ast
import os
import re
from collections.abc import Iterable
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import resolve_name
from typing import NamedTuple

from oarlock._rank import hazards, submitted
from oarlock._rank.libraries import SHAREABLE, origin_of
from oarlock._rank.program import Program, read_header
from oarlock._rank.reach import ELSEWHERE, Reach
from oarlock._rank.step import Changes, Step

# Parsing more than this would take longer than preloading saves.
_MOST_SOURCE = 2_000_000
# Making an optimizer imports `torch._dynamo`, which takes as long as PyTorch itself.
_NEEDS_DYNAMO = re.compile(rb"optim|oarlock\.torch|DistributedDataParallel|torch\.compile")


class Scope:
    """One of the program's own modules, or a call of one of its functions."""

    def __init__(self, name: str, file: str, package: str, search: list[str] | None = None) -> None:
        self.name = name
        self.file = file
        self.package = package
        self.search = search
        self.names: dict[str, Value] = {}


class Definition(NamedTuple):
    node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
    scope: Scope


# A string is the dotted name of something in a library. None is anything else.
Value = str | Scope | Definition | None


class Prediction(NamedTuple):
    steps: list[Step]
    # Why a library that is worth preloading was left out.
    reason: str | None
    reaches: dict[str, Reach]


def predict(program: Program, code: str | None) -> Prediction:
    reader = _Reader()
    try:
        reader.read_program(program, code)
    except RecursionError:
        return Prediction(
            [], "the program's source is too deeply nested to follow", {ELSEWHERE: Reach.EVERYTHING}
        )
    reader.add_dynamo()
    left_out = (reason for package, reason in reader.left_out.items() if package not in reader.packages)
    reaches = {**reader.reaches, ELSEWHERE: max(reader.reach, Reach.KNOWN_PACKAGES)}
    return Prediction(reader.steps, next(left_out, None), reaches)


class _Reader:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.packages: list[str] = []
        self.left_out: dict[str, str] = {}
        self.reach = Reach.NOTHING
        self.reaches: dict[str, Reach] = {}
        self._env: Changes = {}
        self._computes_variables = False
        self._wrote = False
        self._varies = False
        self._modules: dict[str, Scope] = {}
        self._called: set[ast.AST] = set()
        self._understood: set[ast.AST] = set()
        self._sources: list[tuple[bytes, ast.Module]] = []
        self._budget = _MOST_SOURCE
        # Where prediction ended, in words.
        self._stop: str | None = None
        # A rank that finds a wrong prediction starts over. That is only unseen if it has done nothing yet,
        # so prediction ends once there has been both an action and an import that we cannot see into.
        self._acted = False
        self._opaque: str | None = None

    def read_program(self, program: Program, code: str | None) -> None:
        """`code` is a task's file."""
        if code is not None:
            with open(code, "rb") as task:
                header = read_header(task)
            outline = "".join(f"import {name}\n" for name in header.modules if re.fullmatch(r"[\w.]+", name))
            self._read(Scope("", "the task", ""), (outline + header.first_imports).encode())
            self._read_task_bodies(header.sources)
        elif program.kind == "module":
            self._own_module(program.target, as_main=True)
        else:
            file = program.target
            self._read_file(
                Scope("__main__", os.path.join(file, "__main__.py") if os.path.isdir(file) else file, "")
            )

    def _read_task_bodies(self, sources: dict[str, list[str]]) -> None:
        """Any function that travels with a task may run, so all count for the reach, and none for more."""
        left_out, self._stop = dict(self.left_out), "the task runs"
        self.reach = max(self.reach, Reach.KNOWN_PACKAGES)
        scopes = list(self._modules.values())
        for file, lines in sources.items():
            scopes.append(Scope("", file, ""))
            self._read(scopes[-1], "".join(lines).encode(errors="replace"), certain=False)
        for value in [value for scope in scopes for value in scope.names.values()]:
            if isinstance(value, Definition):
                self._enter(value, certain=False)
        self.left_out = left_out

    def _enter(self, called: Definition, certain: bool) -> None:
        definition, home = called
        if definition not in self._called:
            self._called.add(definition)
            # Any of a class's methods may run once it is in use.
            methods = [each.body for each in definition.body if isinstance(each, ast.FunctionDef)]
            is_class = isinstance(definition, ast.ClassDef)
            for body in methods if is_class else [definition.body]:
                inner = Scope(home.name, home.file, home.package)
                inner.names = dict(home.names)
                self._block(body, inner, certain and not is_class)

    def add_dynamo(self) -> None:
        has_it = any(step.module == "torch._dynamo" for step in self.steps)
        if "torch" in self.packages and not has_it and self._budget >= 0:
            wanted = any(_NEEDS_DYNAMO.search(source) for source, _ in self._sources)
            trees = (tree for source, tree in self._sources if b"env" in source)
            if wanted and not any(hazards.may_configure_compiler(tree, self._understood) for tree in trees):
                self.steps.append(Step("torch._dynamo", [], list(self.packages), dict(self._env)))

    def _parse(self, source: bytes) -> ast.Module | None:
        self._budget -= len(source)
        if self._budget < 0:
            self._stop = self._stop or "the program has too much source to read"
            self.reach = Reach.EVERYTHING
            return None
        try:
            tree = hazards.parse(source)
        except (SyntaxError, ValueError):
            return None
        self._sources.append((source, tree))
        self._varies = self._varies or bool(hazards.VARYING.search(source))
        return tree

    def _read_file(self, scope: Scope, certain: bool = True) -> None:
        # Reading a pipe, as in `oarlock launch <(...)`, would leave nothing for the ranks.
        if os.path.isfile(scope.file) and os.access(scope.file, os.R_OK):
            self._read(scope, submitted.read(scope.file, _MOST_SOURCE + 1), certain)

    def _read(self, scope: Scope, source: bytes, certain: bool = True) -> None:
        if tree := self._parse(source):
            self._block(tree.body, scope, certain)
        else:
            self._opaque = self._opaque or scope.name

    def _halt(self, scope: Scope, node: ast.stmt | ast.expr, what: str) -> None:
        self._stop = self._stop or f"{os.path.basename(scope.file)}:{node.lineno} {what}"

    def _block(self, statements: Iterable[ast.stmt], scope: Scope, certain: bool) -> None:
        for statement in statements:
            self._statement(statement, scope, certain)

    def _statement(self, node: ast.stmt, scope: Scope, certain: bool) -> None:
        match node:
            case ast.Import(names):
                for alias in names:
                    module, top = self._import(alias.name, [], certain), alias.name.partition(".")[0]
                    scope.names[alias.asname or top] = (
                        module if alias.asname else self._modules.get(top) or top
                    )
            case ast.ImportFrom():
                self._import_from(node, scope, certain)
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                scope.names[name] = Definition(node, scope)
            case ast.If(test, body, orelse) if (known := hazards.outcome(test, scope.name)) is not None:
                self._block(body if known else orelse, scope, certain)
            case ast.Try(body, handlers, orelse, finalbody):
                self._block(body, scope, certain)
                # A fallback such as `except ImportError: wandb = None` must not hide what the name was.
                bound = dict(scope.names)
                self._block((each for handler in handlers for each in handler.body), scope, False)
                scope.names.update(bound)
                self._block([*orelse, *finalbody], scope, certain)
            case ast.Assign(targets, value):
                self._assign(node, targets, value, scope, certain)
            case ast.AugAssign(target, _, value) | ast.AnnAssign(target, _, ast.expr() as value):
                self._assign(node, [target], value, scope, certain and isinstance(node, ast.AnnAssign))
            case ast.Delete(targets):
                self._assign(node, targets, ast.Name(""), scope, False)
            case _:
                self._acted |= isinstance(node, ast.With)
                self._parts(node, scope, certain and isinstance(node, ast.Expr | ast.With | ast.Return))

    def _parts(self, node: ast.AST, scope: Scope, certain: bool) -> None:
        for part in ast.iter_child_nodes(node):
            if isinstance(part, ast.stmt):
                self._statement(part, scope, certain)
            elif not isinstance(part, ast.Lambda):
                self._parts(part, scope, certain and not isinstance(part, ast.BoolOp | ast.IfExp))
                if isinstance(part, ast.Call):
                    self._call(part, scope, certain)

    def _value(self, node: ast.expr, scope: Scope) -> Value:
        match node:
            case ast.Name(name):
                return scope.names.get(name, f"builtins.{name}" if name in hazards.BUILTINS else None)
            case ast.Attribute(owner, name):
                value = self._value(owner, scope)
                if isinstance(value, Scope):
                    return value.names.get(name)
                return f"{value}.{name}" if isinstance(value, str) else value
        return None

    def _assign(
        self, node: ast.stmt, targets: list[ast.expr], value: ast.expr, scope: Scope, certain: bool
    ) -> None:
        self._parts(ast.Expr(value), scope, certain)
        for target in targets:
            owner = self._value(target.value if isinstance(target, ast.Subscript) else target, scope)
            if isinstance(target, ast.Name):
                scope.names[target.id] = self._value(value, scope)
            elif owner == "os.environ" and isinstance(target, ast.Subscript):
                self._set_variable(node, target.slice, value, scope, certain)
            elif owner == "sys.path":
                self._opaque = self._opaque or "from a changed sys.path"
            elif isinstance(owner, str) and hazards.is_hazard(owner):
                self._halt(scope, node, f"sets {owner}")
                self.reach = max(self.reach, hazards.reach_of(owner, assigned=True))

    def _set_variable(
        self, node: ast.stmt | ast.expr, name: ast.expr, value: ast.expr, scope: Scope, certain: bool
    ) -> None:
        match name, value:
            case ast.Constant(str() as key), ast.Constant(str() as text) if certain and hazards.is_variable(
                key, text
            ):
                if not self._stop:
                    self._understood.add(node)
                    if not (isinstance(node, ast.Call) and (key in self._env or key in os.environ)):
                        self._env[key] = text
            case ast.Constant(str() as key), _:
                self._computes_variables = True
                self._halt(scope, node, f"sets {key} to a value that is not known ahead")
            case _:
                self._halt(scope, node, "changes the environment")

    def _call(self, node: ast.Call, scope: Scope, certain: bool) -> None:
        callee = self._value(node.func, scope)
        arguments = [
            self._value(each, scope) for each in (*node.args, *(each.value for each in node.keywords))
        ]
        if "os.environ" in arguments and not isinstance(callee, str):
            self._halt(scope, node, "passes os.environ on")
        if callee == "builtins.setattr" and arguments and isinstance(arguments[0], str):
            self.reach = max(self.reach, hazards.reach_of(arguments[0], assigned=True))
        match callee:
            case Definition():
                self._enter(callee, certain)
            case "os.environ.setdefault" if len(node.args) == 2:
                self._set_variable(node, node.args[0], node.args[1], scope, certain)
            case str(name) if name.startswith(("sys.path.", "site.addsitedir")):
                self._opaque = self._opaque or "from a changed sys.path"
            case str(name) if hazards.is_hazardous_call(name, node):
                self._halt(scope, node, f"calls {name.removeprefix('builtins.')}")
                self.reach = max(self.reach, hazards.reach_of(name, assigned=False))
            case name:
                if isinstance(node.func, ast.Attribute) and node.func.attr in hazards.LOGGER_CHANGES:
                    self._halt(scope, node, "configures logging")
                if hazards.is_action(name if isinstance(name, str) else None, node):
                    self._acted = True
                    self._wrote |= name != "builtins.print"

    def _import_from(self, node: ast.ImportFrom, scope: Scope, certain: bool) -> None:
        try:
            name = resolve_name("." * node.level + (node.module or ""), scope.package)
        except ImportError:
            return
        module = self._import(name, [alias.name for alias in node.names if alias.name != "*"], certain)
        for alias in node.names:
            if not isinstance(module, Scope):
                scope.names[alias.asname or alias.name] = f"{name}.{alias.name}"
            elif alias.name == "*":
                scope.names.update(module.names)
            else:
                if alias.name not in module.names and module.search:
                    self._own_module(f"{name}.{alias.name}", certain)
                scope.names[alias.asname or alias.name] = module.names.get(alias.name)

    def _import(self, name: str, names: list[str], certain: bool) -> Value:
        package = name.partition(".")[0]
        if f"{name}.".startswith("oarlock.torch.") or (name == "oarlock" and "torch" in names):
            self._import("torch", [], certain)
        origin = (
            origin_of(package)[0] if package not in ("__main__", "oarlock", "cloudpickle") else "standard"
        )
        if origin == "own":
            return self._own_module(name, certain)
        self._note_reach(name, names)
        if origin == "library" and package in SHAREABLE:
            if self._acted and self._opaque and not self._stop:
                self._stop = f"the program acts, and imports {self._opaque},"
            if self._stop:
                self.left_out.setdefault(package, f"{self._stop} before it imports {package}")
            elif not certain:
                self.left_out.setdefault(package, f"the program imports {package} only under a condition")
            elif not any((step.module, step.names) == (name, names) for step in self.steps):
                self.steps.append(Step(name, names, list(self.packages), dict(self._env)))
                self.packages += [] if package in self.packages else [package]
        elif origin == "library":
            self._opaque = self._opaque or package
        return name

    def _note_reach(self, module: str, names: list[str]) -> None:
        # The next attempt would find that the import does not fit, start over, and write twice.
        may_start_over = self._wrote and self._computes_variables and self._varies
        parts = module.split(".")
        for each in (
            *(".".join(parts[: end + 1]) for end in range(len(parts))),
            *(f"{module}.{name}" for name in names),
        ):
            self.reaches.setdefault(each, Reach.EVERYTHING if may_start_over else self.reach)

    def _own_module(self, name: str, certain: bool = True, as_main: bool = False) -> Scope | None:
        parent_name, _, own_name = name.rpartition(".")
        parent = self._own_module(parent_name, certain) if parent_name else None
        if name in self._modules:
            return self._modules[name]
        spec = _find(name, parent) if parent_name else origin_of(name)[1]
        if spec is None:
            return None
        search = None if spec.submodule_search_locations is None else list(spec.submodule_search_locations)
        is_main = as_main and search is None
        scope = Scope(
            "__main__" if is_main else name, spec.origin or "", name if search else parent_name, search
        )
        self._modules[name] = scope
        if parent:
            parent.names[own_name] = scope
        if scope.file.endswith(".py"):
            self._read_file(scope, certain)
        elif scope.file:
            self._opaque = self._opaque or name
        if as_main and search:
            self._own_module(f"{name}.__main__", as_main=True)
        return scope


def _find(name: str, parent: Scope | None) -> ModuleSpec | None:
    # By its last name alone: a namespace package's spec would look its parent up in `sys.modules`.
    return PathFinder.find_spec(name.rpartition(".")[2], parent.search) if parent and parent.search else None
