"""What a code object does and which names it uses, whatever its comments and line numbers."""

import contextlib
import dis
import functools
import types
from collections.abc import Iterator
from importlib.util import resolve_name
from typing import NamedTuple

from oarlock import _native

# Code that uses one of these can reach any name of a module.
WHOLE = frozenset({"globals", "eval", "exec", "vars", "getattr", "__dict__"})
FINDS_SUBCLASSES = frozenset({"__init_subclass__", "__subclasses__"})
_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")


class Use(NamedTuple):
    """A module's `name`, or the module itself. Where that is a module, the user may ask it for any of `names`."""

    module: str
    name: str | None
    names: frozenset[str]


class Scan(NamedTuple):
    digest: str
    globals: frozenset[str]
    # Those and all attributes' names.
    names: frozenset[str]
    # Each a module with its leading dots, and what is imported from it.
    imports: tuple[tuple[str, tuple[str, ...]], ...]

    def uses(self, package: str) -> Iterator[Use]:
        if self.names & FINDS_SUBCLASSES:
            yield Use("builtins", "type", FINDS_SUBCLASSES)
        for relative, taken in self.imports:
            with contextlib.suppress(ImportError):
                module = resolve_name(relative, package)
                yield Use(module, None, frozenset() if taken else self.names)
                yield from (Use(module, name, self.names) for name in taken)
                if not taken:
                    yield Use(module.partition(".")[0], None, self.names)


def _constant(value: object) -> str:
    if isinstance(value, types.CodeType):
        return scan(value).digest
    if isinstance(value, tuple | frozenset):
        texts = list(map(_constant, value))
        return f"{type(value).__name__}({','.join(texts if isinstance(value, tuple) else sorted(texts))})"
    return hex(value) if type(value) is int else ascii(value)


@functools.lru_cache(maxsize=8192)
def scan(code: types.CodeType) -> Scan:
    shape = code.co_name, code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
    doc = code.co_consts[0] if code.co_consts and isinstance(code.co_consts[0], str) else None
    texts = [ascii((shape, code.co_varnames, code.co_exceptiontable, doc))]
    loaded, names, imports = set(), set(code.co_names), []
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for index, step in enumerate(steps):
        if step.argval == "__firstlineno__" and step.opname == "STORE_NAME":
            texts.pop()
        elif step.opcode in dis.hasconst and step.arg is not None:
            texts.append(f"{step.opname} {_constant(code.co_consts[step.arg])}")
        else:
            texts.append(f"{step.opname} {step.arg} {step.argval!a}")
        if step.opname in _LOADS:
            loaded.add(step.argval)
        elif step.opname == "IMPORT_NAME":
            imports.append(("." * steps[index - 2].argval + step.argval, steps[index - 1].argval or ()))
    for inner in (scan(each) for each in code.co_consts if isinstance(each, types.CodeType)):
        loaded |= inner.globals
        names |= inner.names
        imports += inner.imports
    digest = _native.hash_parts(["\n".join(texts).encode()])[:32]
    return Scan(digest, frozenset(loaded), frozenset(names), tuple(imports))
