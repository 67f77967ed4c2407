"""Turns what the user wrote into the values that the hints ask for."""

import collections.abc
import contextlib
import dataclasses
import datetime
import decimal
import enum
import os
import pathlib
import types
import typing
from collections.abc import Callable
from typing import Any

from oarlock import _native
from oarlock._command import WrongCall
from oarlock._command.given import Given, inline
from oarlock._command.loading import suggestion
from oarlock._files import Data
from oarlock._job import Job
from oarlock._values import hints
from oarlock._values.hints import MISSING, Field

_NULLS = ("", "~", "null", "none")
_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)
_SEQUENCES = {list: list, tuple: tuple, set: set, frozenset: frozenset, collections.abc.Set: set}
_SEQUENCES |= dict.fromkeys(
    (collections.abc.Sequence, collections.abc.Iterable, collections.abc.Collection), list
)


def _float(text: str) -> float:
    return float(text.lower().replace(".inf", "inf").replace(".nan", "nan"))


def _int(text: str) -> int:
    with contextlib.suppress(ValueError):
        return int(text, 0)
    # Such as 007, or 1e6 for a number of steps.
    number = decimal.Decimal(text)
    if number != number.to_integral_value() or number.adjusted() > 100:
        raise ValueError
    return int(number)


_SCALARS: dict[object, Callable[[str], object]] = {
    str: str,
    bytes: os.fsencode,
    int: _int,
    float: _float,
    complex: complex,
    bool: lambda text: _BOOLEANS[text.strip().lower()],
    decimal.Decimal: decimal.Decimal,
    datetime.date: datetime.date.fromisoformat,
    datetime.datetime: datetime.datetime.fromisoformat,
    datetime.timedelta: lambda text: datetime.timedelta(seconds=_native.parse_duration(text)),
    pathlib.Path: lambda text: pathlib.Path(os.path.expanduser(text)),
    Job: Job,
}


def _spelled(given: Given, path: str) -> str:
    return path if given.where else f"--{path}"


def _wrong(given: Given, hint: Any, path: str, advice: str = "") -> WrongCall:
    if given.content == [] and given.is_word:
        return given.refuse(f"--{path} needs a value")
    found = (
        repr(given.content)
        if isinstance(given.content, str)
        else "a list"
        if isinstance(given.content, list)
        else "a mapping"
    )
    return given.refuse(f"{_spelled(given, path)} must be {hints.name_of(hint)}, and is {found}{advice}")


def _is_null(given: Given) -> bool:
    is_blank_word = given.is_word and given.content == ""
    return (
        isinstance(given.content, str)
        and not (given.is_quoted or is_blank_word)
        and given.content.lower() in _NULLS
    )


def _guess(given: Given, path: str) -> object:
    if given.content == [] and given.is_word:
        return True
    if isinstance(given.content, list):
        return [_guess(item, path) for item in given.content]
    if isinstance(given.content, dict):
        return {key: _guess(item, path) for key, item in _entries(given, {}, path).items()}
    text = given.content
    if given.is_word and text.startswith(("[", "{")):
        return _guess(inline(text, f"--{path}"), path)
    if _is_null(given) or (not given.is_quoted and text.lower() in ("true", "false")):
        return _BOOLEANS.get(text.lower())
    for parse in () if given.is_quoted or not any(map(str.isdigit, text)) else (int, float):
        with contextlib.suppress(ValueError):
            return parse(text)
    return text


def convert(given: Given, hint: Any, path: str, default: Any = MISSING) -> Any:
    origin, args = hints.parts(hint)
    if default is None and _is_null(given):
        return None
    if origin is typing.Union:
        return _union(given, hint, args, path, default)
    if origin in (Any, object) or isinstance(origin, typing.TypeVar):
        return _guess(given, path)
    is_mapping = origin in (dict, collections.abc.Mapping, collections.abc.MutableMapping)
    fields = hints.fields(origin)
    if (
        (fields is not None or is_mapping or origin in _SEQUENCES)
        and given.is_word
        and isinstance(given.content, str)
    ):
        word = given.content
        parts = [Given(part.strip(), is_word=True) for part in word.split(",") if word]
        given = (
            inline(word, f"--{path}")
            if word.startswith(("[", "{"))
            else Given(parts)
            if origin in _SEQUENCES
            else given
        )
    if fields is not None and (isinstance(given.content, dict) or (given.content == "" and given.where)):
        return _record(given, origin, fields, path, default)
    if is_mapping and isinstance(given.content, dict):
        keys, values = args or (str, Any)
        entries = _entries(given, {}, path).items()
        # Flags for single keys add to the default, and a whole mapping replaces it.
        adds = isinstance(default, dict) and given.is_word and not given.under
        return (default if adds else {}) | {
            convert(Given(key, each.where), keys, f"{path}.{key}"): convert(each, values, f"{path}.{key}")
            for key, each in entries
        }
    if isinstance(given.content, list) and (origin in _SEQUENCES or (fields and issubclass(origin, tuple))):
        return _sequence(given, given.content, origin, args, path)
    if origin is bool and given.content == [] and given.is_word:
        return True
    if not isinstance(given.content, str) or fields is not None or is_mapping or origin in _SEQUENCES:
        raise _wrong(given, hint, path)
    return _scalar(given, given.content, hint, path)


def _scalar(given: Given, text: str, hint: Any, path: str) -> object:
    origin, args = hints.parts(hint)
    if origin is types.NoneType and _is_null(given):
        return None
    if origin is types.NoneType or (given.where and not given.is_quoted and text in ("", "~", "null")):
        raise _wrong(given, hint, path)
    if origin is typing.Literal or (isinstance(origin, type) and issubclass(origin, enum.Enum)):
        return _choice(given, text, args or tuple(typing.cast(Any, origin)), path)
    if isinstance(origin, type) and issubclass(origin, Data):
        data = origin(os.path.expanduser(text) or "\0")
        if not data.is_remote and not (os.path.isdir if data.is_dir else os.path.isfile)(data):
            kind = "directory" if data.is_dir else "file"
            raise given.refuse(
                f"{_spelled(given, path)}: {text!r} {f'is not a {kind}' if os.path.exists(data) else 'does not exist'}"
            )
        return data
    if origin not in _SCALARS:
        raise given.refuse(
            f"{_spelled(given, path)} is a {hints.name_of(hint)}, which cannot be given as text"
        )
    try:
        return _SCALARS[origin](text)
    except (ValueError, KeyError, ArithmeticError):
        advice = "; write it as 2027-01-31" if origin in (datetime.date, datetime.datetime) else ""
        if "," in text and origin in (int, float):
            advice = "; write numbers with a point and without commas"
        raise _wrong(given, hint, path, advice) from None


def _choice(given: Given, text: str, choices: tuple[Any, ...], path: str) -> object:
    names = {each.name if isinstance(each, enum.Enum) else str(each): each for each in choices}
    spellings = {str(each.value): each for each in choices if isinstance(each, enum.Enum)} | names
    alike = {each for spelling, each in spellings.items() if spelling.lower() == text.lower()}
    if text in spellings or len(alike) == 1:
        return spellings[text] if text in spellings else alike.pop()
    raise given.refuse(f"{_spelled(given, path)} cannot be {text!r}; {suggestion(text, list(names))}")


def _union(given: Given, hint: Any, choices: tuple[Any, ...], path: str, default: Any) -> object:
    if types.NoneType in choices and _is_null(given):
        return None
    errors = []
    # Any text is a str, and 1 is an int sooner than a float or a bool.
    order = {str: -1 if given.is_quoted else 3, bool: 2, float: 1}
    for choice in sorted(
        set(choices) - {types.NoneType}, key=lambda each: (order.get(each, 0), choices.index(each))
    ):
        try:
            return convert(given, choice, path, default)
        except WrongCall as error:
            errors.append(error)
    raise errors[0] if len(errors) == 1 else _wrong(given, hint, path)


def _sequence(given: Given, items: list[Given], origin: Any, args: tuple[Any, ...], path: str) -> object:
    fields = hints.fields(origin)
    fixed = (
        [field.hint for field in fields.values()]
        if fields
        else args
        if origin is tuple and args[-1:] != (...,)
        else ()
    )
    if fixed and len(fixed) != len(items):
        raise given.refuse(f"{_spelled(given, path)} must have {len(fixed)} items, and has {len(items)}")
    values = [
        convert(item, fixed[index] if fixed else (*args, Any)[0], f"{path}[{index}]")
        for index, item in enumerate(items)
    ]
    return origin(*values) if fields else _SEQUENCES[origin](values)


def _record(given: Given, kind: Any, fields: dict[str, Field], path: str, default: Any) -> object:
    """What is not given comes from the parameter's default, and then from the fields' own."""
    base = default if isinstance(default, dict if issubclass(kind, dict) else kind) else MISSING
    values = convert_fields(given, fields, f"{path}.", base)
    if base is not MISSING:
        values = (base if isinstance(base, dict) else {name: getattr(base, name) for name in fields}) | values
    if hasattr(kind, "__pydantic_fields__") and not dataclasses.is_dataclass(kind):
        values = {kind.__pydantic_fields__[name].alias or name: value for name, value in values.items()}
    try:
        return kind(**values)
    except (ValueError, TypeError, AssertionError) as error:
        raise given.refuse(f"{_spelled(given, path)}: {error}") from None


def _entries(given: Given, fields: dict[str, Field], path: str) -> dict[str, Given]:
    """A mapping's entries, with dotted keys nested and over those of the file below it."""
    entries = _entries(given.under, fields, path) if given.under else {}
    own: dict[str, Given] = {}
    for key, each in (
        sorted(given.content.items(), key=lambda item: "." in item[0])
        if isinstance(given.content, dict)
        else ()
    ):
        head, _, tail = key.partition(".") if fields else (key, "", "")
        name = head.replace("-", "_") if head.replace("-", "_") in fields else head
        if (
            name not in fields
            and (plain := name.replace("-", "_").removeprefix("no_")) in fields
            and each.content == []
            and each.is_word
        ):
            name, each = plain, Given("false")
        if not tail:
            if name in own:
                raise each.refuse(f"{_spelled(each, path + name)} is given twice")
            own[name] = each
        elif name in own and own[name].is_word and isinstance(flags := own[name].content, dict):
            flags[tail] = each
        else:
            below = own.get(name)
            below = (
                inline(below.content, f"--{path}{name}")
                if below and below.is_word and isinstance(below.content, str)
                else below
            )
            own[name] = Given({tail: each}, each.where, is_word=True, under=below)
    for name, each in own.items():
        if (
            each.is_word
            and isinstance(each.content, dict)
            and not each.under
            and isinstance(getattr(entries.get(name), "content", None), dict)
        ):
            each = dataclasses.replace(each, under=entries[name])
        entries[name] = each
    return entries


def convert_fields(
    given: Given, fields: dict[str, Field], path: str, base: Any, rest: Any = MISSING
) -> dict[str, Any]:
    """`base` has the values of the fields that are not given. `rest` is the hint of any other names."""
    values, entries = {}, _entries(given, fields, path)
    for name, each in entries.items():
        if name in fields:
            default = (
                fields[name].default() if base is MISSING or isinstance(base, dict) else getattr(base, name)
            )
            values[name] = convert(each, fields[name].hint, path + name, default)
        elif rest is not MISSING:
            values[name] = convert(each, rest, path + name)
        else:
            spell = _spelled(each, path + "{}")
            raise each.refuse(
                f"there is no input {_spelled(each, path + name)}; {suggestion(name.replace('-', '_'), _paths(fields), spell)}"
            )
    for name, field in fields.items():
        if name not in values and field.is_required and base is MISSING:
            if (inner := hints.fields(hints.parts(field.hint)[0])) is None:
                raise WrongCall(f"--{path}{name} is needed: {hints.name_of(field.hint)}")
            values[name] = _record(Given({}), hints.parts(field.hint)[0], inner, path + name, MISSING)
    return values


def _paths(fields: dict[str, Field]) -> list[str]:
    """With one level more, since `--lr` for `--hp.lr` is the likeliest slip."""
    inner = {name: hints.fields(hints.parts(field.hint)[0]) or () for name, field in fields.items()}
    return [*fields, *(f"{name}.{each}" for name, names in inner.items() for each in names)]
