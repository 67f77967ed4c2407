"""Loads the user's file just as `python FILE` would, short of its `if __name__ == "__main__":` block."""

import ast
import difflib
import importlib
import os
import sys
import types
from typing import Any

from oarlock import _task
from oarlock._code.module import is_main_test
from oarlock._command import WrongCall
from oarlock._rank import submitted
from oarlock._task import Runnable, Workflow


class _NotMain(ast.NodeTransformer):
    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        return ast.copy_location(ast.Constant(False), node) if is_main_test(node) else node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        """Functions stay as they are, so that both ways of running the file share the cache."""
        return node


def script(file: str, path: list[str] | None = None, package: str | None = None) -> types.ModuleType:
    try:
        text = submitted.read(file)
    except OSError as error:
        raise WrongCall(f"cannot open {file}: {error.strerror}") from None
    main = types.ModuleType("__main__")
    main.__file__, main.__package__ = os.path.abspath(file), package
    sys.path[:] = path or [os.path.dirname(os.path.realpath(file)), *sys.path[not sys.flags.safe_path :]]
    sys.modules["__main__"], sys.argv[:] = main, [file]
    code = compile(_NotMain().visit(ast.parse(text, main.__file__)), main.__file__, "exec", dont_inherit=True)
    submitted.quote(main.__file__, text)
    _task.loading = file
    try:
        exec(code, vars(main))
    finally:
        _task.loading = None
    return main


def suggestion(word: str, choices: list[str], spell: str = "{}") -> str:
    lowered = {choice.lower(): choice for choice in choices}
    if close := difflib.get_close_matches(word.lower(), lowered, 1, 0.5):
        return f"did you mean {spell.format(lowered[close[0]])}?"
    return (
        f"there {'is' if len(choices) == 1 else 'are'} {', '.join(map(spell.format, choices[:30])) or 'none'}"
    )


def _pick(module: types.ModuleType, file: str, name: str | None) -> Runnable[..., object]:
    """Without a name, the file's only workflow, or else its only task."""
    found = {key: each for key, each in vars(module).items() if isinstance(each, Runnable)}
    likely: list[Runnable[..., object]] = [
        each for each in found.values() if isinstance(each, Workflow)
    ] or list(found.values())
    if name is None:
        if len(likely) != 1:
            raise WrongCall(f"name a workflow or a task of {file}; it has {', '.join(found) or 'none'}")
        return likely[0]
    named = [each for each in found.values() if each._name == name]
    if target := found.get(name.replace("-", "_")) or (len(named) == 1 and named[0]):
        return target
    if callable(vars(module).get(name)):
        raise WrongCall(
            f"{name} in {file} is neither a workflow nor a task; decorate it with @oarlock.workflow or @oarlock.task"
        )
    raise WrongCall(f"{file} has no workflow or task {name}; {suggestion(name, list(found))}")


def named(words: list[str]) -> tuple[str, str, Runnable[..., object], list[str]]:
    """The file, the name as it was typed, the workflow or task that has it, and the words that are left."""
    file, *words = words
    name = words.pop(0) if words and not words[0].startswith("-") else None
    target = _pick(script(file), file, name)
    return file, name or target._name, target, words


def origin(found: dict[str, Any]) -> Runnable[..., object]:
    """The function of a run that is to be resumed, as it is today."""
    run, where = found["run"], found["origin"]
    if where["name"] is not None:
        if os.path.isdir(where["directory"]):
            os.chdir(where["directory"])
        sys.path[:] = where["path"]
        module = (
            script(where["file"], where["path"], where["package"])
            if where["file"]
            else importlib.import_module(where["module"])
        )
        if isinstance(target := vars(module).get(where["name"]), Runnable):
            return target
    name = found["name"]
    raise WrongCall(
        f"{name} is not defined at the top of a file; call {name}.resume({run!r}) where it is defined"
    )
