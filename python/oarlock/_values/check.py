"""Checks a value against its hint. It changes nothing, and accepts what it cannot judge."""

import collections
import contextlib
import numbers
import os
import reprlib
import sys
import typing
from collections.abc import Mapping
from typing import Any

from oarlock._files import Data
from oarlock._job import Job
from oarlock._values import hints

_LISTS = list, tuple, set, frozenset, collections.deque


class Mismatch(TypeError):
    pass


def _is_instance(value: Any, kind: Any) -> bool:
    if kind is int or kind is float or kind is complex:
        # NumPy's numbers count, and an int will do for a float.
        return isinstance(value, {int: numbers.Integral, float: numbers.Real, complex: numbers.Complex}[kind])
    if kind is bool and (numpy := sys.modules.get("numpy")):
        return isinstance(value, bool | numpy.bool_)
    with contextlib.suppress(TypeError):
        return not isinstance(kind, type) or isinstance(value, kind)
    return True


def _refuse(value: object, hint: Any, path: str) -> Mismatch:
    origin, kind = hints.parts(hint)[0], type(value)
    found = (
        "None"
        if value is None
        else f"the {kind.__name__} {reprlib.repr(value)}"
        if kind.__module__ == "builtins"
        else f"a {kind.__name__}"
    )
    advice = ""
    if (
        isinstance(origin, type)
        and issubclass(origin, Data)
        and isinstance(value, str | os.PathLike)
        and not isinstance(value, Data)
    ):
        advice = f"; pass oarlock.{origin.__name__}({os.fspath(value)!r})"
    elif isinstance(origin, type) and origin.__name__ == kind.__name__:
        advice = " of another definition, such as a cell's before it was run again"
    return Mismatch(f"{path} must be {hints.name_of(hint)}, and is {found}{advice}")


class Checker:
    """With `takes_jobs`, a `Job` stands for its result, except those that it notes in `handles`."""

    def __init__(self, takes_jobs: bool = False) -> None:
        self.handles: set[int] = set()
        self._takes_jobs = takes_jobs
        # A value may hold itself.
        self._entered: set[tuple[int, int]] = set()

    def check(self, value: Any, hint: Any, path: str) -> None:
        if hint is Any or (type(value) is hint and hint in (int, float, str, bool)):
            return None
        if isinstance(value, Job) and self._takes_jobs:
            return self._job(value, hint, path)
        origin, args = hints.parts(hint)
        if origin is typing.Union:
            return self._union(value, hint, args, path)
        if origin is typing.Literal:
            is_right = any(type(value) is type(choice) and value == choice for choice in args)
        else:
            is_right = _is_instance(
                value, dict if isinstance(origin, type) and hasattr(origin, "__required_keys__") else origin
            )
        if not is_right:
            raise _refuse(value, hint, path)
        if isinstance(origin, type) and (key := (id(value), id(hint))) not in self._entered:
            self._entered.add(key)
            try:
                self._inside(value, origin, args, path)
            finally:
                self._entered.discard(key)
        return None

    def _job(self, job: Job[Any], hint: Any, path: str) -> None:
        if hints.is_handle(hint):
            self.handles.add(id(job))
            return
        gives, wants = hints.parts(job._returns)[0], hints.parts(hint)[0]
        known = {str, bytes, bool, int, float, list, dict, tuple, set}
        are_plain = all(
            isinstance(each, type) and (each in known or issubclass(each, Data)) for each in (gives, wants)
        )
        if are_plain and not issubclass(gives, wants) and (gives, wants) not in ((int, float), (bool, float)):
            raise Mismatch(
                f"{path} must be {hints.name_of(hint)}, and is a job that returns {hints.name_of(job._returns)}"
            )

    def _union(self, value: object, hint: Any, choices: tuple[Any, ...], path: str) -> None:
        deeper = []
        for choice in choices:
            try:
                return self.check(value, choice, path)
            except Mismatch as mismatch:
                if not str(mismatch).startswith(f"{path} must be"):
                    deeper.append(mismatch)
        raise deeper[0] if len(deeper) == 1 else _refuse(value, hint, path)

    def _inside(self, value: Any, origin: type, args: tuple[Any, ...], path: str) -> None:
        if (fields := hints.fields(origin)) is not None:
            if not hasattr(origin, "__pydantic_fields__"):
                self._fields(value, fields, path)
        elif (
            isinstance(value, Mapping)
            and len(args) == 2
            and origin.__module__ in ("builtins", "collections", "collections.abc")
        ):
            self._each(value, args[0], lambda _, key: f"a key of {path}")
            keys = list(value)
            self._each(value.values(), args[1], lambda index, _: f"{path}[{keys[index]!r}]")
        elif origin is tuple and args and args[-1] is not ...:
            if len(value) != len(args):
                raise Mismatch(f"{path} must have {len(args)} items, and has {len(value)}")
            for index, (item, hint) in enumerate(zip(value, args, strict=True)):
                self.check(item, hint, f"{path}[{index}]")
        elif (
            isinstance(value, _LISTS)
            and args
            and origin.__module__ in ("builtins", "collections", "collections.abc")
        ):
            self._each(value, args[0], lambda index, _: f"{path}[{index}]")

    def _each(self, items: Any, hint: Any, path: typing.Callable[[int, object], str]) -> None:
        kinds = set(map(type, items))
        if hint is not Any and not (
            hint in (int, float, str, bool) and kinds <= ({int, float} if hint is float else {hint})
        ):
            for index, item in enumerate(items):
                self.check(item, hint, path(index, item))

    def _fields(self, value: Any, fields: dict[str, hints.Field], path: str) -> None:
        is_dict = isinstance(value, dict)
        for name, field in fields.items():
            item = value.get(name, hints.MISSING) if is_dict else getattr(value, name, hints.MISSING)
            if item is hints.MISSING and field.is_required:
                raise Mismatch(f"{path} lacks {name}")
            # `limit: int = None` is common enough.
            if item is not hints.MISSING and not (item is None and field.default() is None):
                self.check(item, field.hint, f"{path}[{name!r}]" if is_dict else f"{path}.{name}")
