"""A call's arguments: named, checked against their hints, digested and stored."""

import copy
import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

from oarlock import _annotations
from oarlock._code.scan import Use
from oarlock._errors import OarlockError
from oarlock._job import Job
from oarlock._task import Runnable
from oarlock._values import hints, pickling
from oarlock._values.check import Checker, Mismatch
from oarlock._values.contents import Contents
from oarlock._values.digest import Digester, digest_of
from oarlock._values.encode import Encoder, TooLarge
from oarlock._values.storage import Json

_Kind = inspect.Parameter


class Inputs(NamedTuple):
    """The arguments by name. Those of `*args` are named "args[0]" and so on."""

    values: dict[str, Any]
    # The names of those that were given by position.
    positional: list[str]
    # The ids of the `Job` objects that stay handles.
    handles: frozenset[int] = frozenset()

    def arguments(self) -> tuple[list[Any], dict[str, Any]]:
        keywords = dict(self.values)
        return [keywords.pop(name) for name in self.positional], keywords


def _hint_of(function_hints: Mapping[str, Any], signature: inspect.Signature, name: str) -> Any:
    parameter = signature.parameters.get(name.partition("[")[0])
    if parameter is None:
        parameter = next(
            (each for each in signature.parameters.values() if each.kind is _Kind.VAR_KEYWORD), None
        )
    return function_hints.get(parameter.name, Any) if parameter else Any


def _check(checker: Checker, signature: inspect.Signature, name: str, value: object, hint: Any) -> None:
    """A parameter whose default is None takes None, whatever its hint."""
    if value is not None or getattr(signature.parameters.get(name), "default", ...) is not None:
        checker.check(value, hint, name)


def check(
    values: Mapping[str, object], signature: inspect.Signature, function_hints: Mapping[str, Any]
) -> None:
    """For a rank, which has the results that `Job`s stood for. Raises `Mismatch`."""
    for name, value in values.items():
        _check(Checker(), signature, name, value, _hint_of(function_hints, signature, name))


def bind(target: Runnable[..., object], args: Any, kwargs: Mapping[str, object]) -> Inputs:
    signature, function_hints = target._signature, target._hints
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        try:
            # A decorator may supply some of the arguments itself.
            signature, function_hints = _annotations.signature(target.fn, follow_wrapped=False), {}
            signature.bind(*args, **kwargs)
            if signature == target._signature or not _supplies_arguments(target, error):
                raise error
        except (TypeError, ValueError):
            raise TypeError(f"{target._name}(): {error}") from None
    names = [each.name for each in signature.parameters.values() if each.kind <= _Kind.VAR_POSITIONAL]
    if names and signature.parameters[names[-1]].kind is _Kind.VAR_POSITIONAL:
        names[-1:] = (f"{names[-1]}[{index}]" for index in range(len(args) - len(names) + 1))
    # `**kwargs` may take the name of a parameter that is given by position only.
    names = [f"{name}[]" if name in kwargs else name for name in names]
    values, checker = dict(zip(names, args, strict=False)) | dict(kwargs), Checker(takes_jobs=True)
    for name, value in values.items():
        hint = _hint_of(function_hints, signature, name)
        if isinstance(value, Job) and hints.is_handle(hint):
            # The same job may stand for its result in another argument.
            value = values[name] = copy.copy(value)
        try:
            _check(checker, signature, name, value, hint)
        except Mismatch as mismatch:
            raise TypeError(f"{target._name}(): {mismatch}") from None
    return Inputs(values, names[: len(args)], frozenset(checker.handles))


def _supplies_arguments(target: Runnable[..., object], error: TypeError) -> bool:
    return hasattr(target.fn, "__wrapped__") and "missing" in str(error)


class Stored(NamedTuple):
    value: Json
    parts: dict[str, str]
    # The jobs whose results it needs.
    after: list[str]
    uses: set[Use]


def _read(encoder: Encoder, value: object, named: Mapping[str, object], what: str) -> None:
    """Reads `value` for storing, or names the part of `named` that cannot travel."""
    try:
        encoder.read(value)
    except TooLarge as error:
        raise ValueError(f"{what}: {error}") from None
    except Exception as error:
        for name, part in named.items():
            try:
                encoder.pickle(part)
            except (OSError, OarlockError):
                raise type(error)(
                    f"{what}: {pickling.culprit(part, name, encoder.pickle)}: {error}"
                ) from None
            except Exception:
                culprit = pickling.culprit(part, name, encoder.pickle)
                raise TypeError(f"{what}: {culprit} cannot be pickled: {error}") from error
        raise


def store(inputs: Inputs, target: Runnable[..., object], contents: Contents) -> Stored:
    after: dict[str, int] = {}

    def is_result(job: Job[Any]) -> bool:
        return id(job) not in inputs.handles

    def job_text(job: Job[Any]) -> str:
        return f"result {after.setdefault(job.id, len(after))}" if is_result(job) else f"job {job.id}"

    encoder, digester, parts = Encoder(contents, is_result), Digester(contents, job_text), {}
    _read(encoder, inputs.values, inputs.values, f"{target._name}()")
    # Passing a default is the same call as leaving it out.
    defaults = ((each.name, each.default) for each in target._signature.parameters.values())
    values = {
        name: default for name, default in defaults if isinstance(default, int | float | str | None)
    } | inputs.values
    for name in sorted(values):
        known, value = len(after), values[name]
        parts[f"input {name}"] = digester.digest(value)
        if isinstance(value, Job) and is_result(value):
            parts[f"input {name}"] = value.id
        elif len(after) > known:
            parts |= {f"input {name}, job {index},": job for job, index in list(after.items())[known:]}
    if sharing := digester.sharing():
        parts["input memory that tensors share"] = digest_of(sharing)
    return Stored(encoder.write(digest_of(repr(parts))), parts | digester.parts, list(after), digester.uses)


def store_result(
    result: object, name: str, contents: Contents, role: str = "its result"
) -> tuple[Json, bool]:
    """The stored value, and whether it holds a job's handle."""
    encoder, digester = Encoder(contents, describes=True), Digester(contents)
    _read(encoder, result, {role: result}, name)
    digest = digester.digest(result)
    if digester.parts or digester.sharing():
        digest = digest_of(repr((digest, digester.parts, digester.sharing())))
    return encoder.write(digest), encoder.has_handles
