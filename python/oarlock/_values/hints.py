"""Reads type hints: of a function's parameters, and of a record's fields."""

import dataclasses
import functools
import inspect
import sys
import types
import typing
from collections.abc import Callable
from typing import Any, NamedTuple

from oarlock import _annotations
from oarlock._job import Job

MISSING: Any = inspect.Parameter.empty


class Field(NamedTuple):
    hint: Any
    is_required: bool
    # Makes the default, which may be `MISSING`.
    default: Callable[[], Any]


def _resolve(annotation: object, names: dict[str, Any], local_names: dict[str, Any]) -> Any:
    """One that cannot be resolved, as under `TYPE_CHECKING`, allows any value."""
    holder = types.SimpleNamespace(__annotations__={"hint": annotation})
    try:
        return typing.get_type_hints(holder, names, local_names)["hint"]
    except Exception:
        return Any


def of_function(function: Callable[..., object], signature: inspect.Signature) -> dict[str, Any]:
    """By parameter, and under "return"."""
    names = getattr(inspect.unwrap(function), "__globals__", {})
    annotations = {name: parameter.annotation for name, parameter in signature.parameters.items()}
    annotations["return"] = MISSING if isinstance(function, type) else signature.return_annotation
    return {name: _resolve(hint, names, {}) for name, hint in annotations.items() if hint is not MISSING}


def constant(value: object) -> Callable[[], object]:
    return lambda: value


@functools.lru_cache(maxsize=1024)
def field_names(kind: Any) -> tuple[str, ...]:
    """All of a dataclass's or a NamedTuple's, also those that its constructor does not take."""
    if issubclass(kind, tuple):
        return tuple(kind._fields)
    return tuple(field.name for field in dataclasses.fields(kind))


@functools.lru_cache(maxsize=1024)
def fields(kind: Any) -> dict[str, Field] | None:
    """Of a dataclass, a NamedTuple, a TypedDict or a pydantic model."""
    if not isinstance(kind, type):
        return None
    if models := getattr(kind, "__pydantic_fields__", None):
        return {
            name: Field(
                field.annotation,
                field.is_required(),
                constant(MISSING if field.is_required() or field.default_factory else field.default),
            )
            for name, field in models.items()
        }
    hints: dict[str, Any] = {}
    for base in reversed(kind.__mro__):
        names = vars(sys.modules[base.__module__]) if base.__module__ in sys.modules else {}
        hints |= {
            name: _resolve(hint, names, {kind.__name__: kind}) for name, hint in _annotations.of(base).items()
        }
    if dataclasses.is_dataclass(kind):
        found = {}
        for field in dataclasses.fields(kind):
            has_default, has_factory = (
                each is not dataclasses.MISSING for each in (field.default, field.default_factory)
            )
            default: Any = (
                field.default_factory if has_factory else constant(field.default if has_default else MISSING)
            )
            if field.init:
                found[field.name] = Field(
                    hints.get(field.name, Any), not (has_default or has_factory), default
                )
        return found
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        defaults = getattr(kind, "_field_defaults", {})
        return {
            name: Field(hints.get(name, Any), name not in defaults, constant(defaults.get(name, MISSING)))
            for name in kind._fields
        }
    if issubclass(kind, dict) and hasattr(kind, "__required_keys__"):
        return {
            name: Field(hint, name in kind.__required_keys__, constant(MISSING))
            for name, hint in hints.items()
        }
    return None


def parts(hint: Any) -> tuple[Any, tuple[Any, ...]]:
    """The hint's origin and arguments, through aliases. All unions have the origin `typing.Union`."""
    while True:
        origin, args = typing.get_origin(hint) or hint, typing.get_args(hint)
        if origin is typing.Annotated or origin in (typing.Required, typing.NotRequired, typing.Final):
            hint = args[0] if args else Any
        elif type(origin).__name__ == "TypeAliasType":
            hint = origin.__value__
        elif isinstance(origin, typing.NewType):
            hint = origin.__supertype__
        else:
            return (
                typing.Union if origin is types.UnionType else types.NoneType if origin is None else origin
            ), args


def is_handle(hint: Any) -> bool:
    origin, args = parts(hint)
    return origin is Job or (origin is typing.Union and any(map(is_handle, args)))


def name_of(hint: Any) -> str:
    origin, args = parts(hint)
    if origin is typing.Union:
        return " | ".join(map(name_of, args))
    if origin is typing.Literal:
        return " | ".join(map(repr, args))
    name = (
        "None"
        if origin is types.NoneType
        else "..."
        if origin is ...
        else getattr(origin, "__name__", str(origin))
    )
    return f"{name}[{', '.join(map(name_of, args))}]" if args else str(name)
