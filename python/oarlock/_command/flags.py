"""A function's inputs, from its flags and a config file."""

import inspect
from typing import Any

from oarlock import _inputs
from oarlock._command import WrongCall, given
from oarlock._command.convert import convert_fields
from oarlock._command.given import Given
from oarlock._task import Runnable
from oarlock._values.hints import MISSING, Field, constant


def parameters(target: Runnable[..., object]) -> dict[str, Field]:
    """A parameter without a hint is read as its default's type, if that is a simple one."""
    fields = {}
    for name, each in target._signature.parameters.items():
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            guess = str if isinstance(each.default, str) else bool if isinstance(each.default, bool) else Any
            fields[name] = Field(
                target._hints.get(name, guess), each.default is MISSING, constant(each.default)
            )
    return fields


def _parse(words: list[str]) -> dict[str, Given]:
    """By dotted name. Each flag takes the words up to the next, and of a repeated flag the last counts."""
    flags: dict[str, list[str]] = {}
    values = None
    for word in words:
        if word == "--":
            values = None
        elif word.startswith("--"):
            name, has_value, value = word[2:].partition("=")
            values = flags[name] = [value] if has_value else []
        elif values is None:
            raise WrongCall(f"{word!r} follows no flag; inputs are given as --NAME VALUE")
        else:
            values.append(word)
    each = {name: [Given(word, is_word=True) for word in values] for name, values in flags.items()}
    return {name: words[0] if len(words) == 1 else Given(words, is_word=True) for name, words in each.items()}


def inputs(target: Runnable[..., object], words: list[str], options: dict[str, Any]) -> _inputs.Inputs:
    fields, flags, config = parameters(target), _parse(words), options["config"]
    for name in fields.keys() & set(options["late"]):
        raise WrongCall(
            f"{name} is both an input and an option of `oarlock {options['command']}`; "
            "put options before FILE, and inputs after `--`"
        )
    if "config" in flags and "config" not in fields:
        if not isinstance(file := flags.pop("config").content, str):
            raise WrongCall("--config takes one file")
        config = file
    kinds = {each.kind: each.name for each in target._signature.parameters.values()}
    rest = (
        target._hints.get(kinds[inspect.Parameter.VAR_KEYWORD], Any)
        if inspect.Parameter.VAR_KEYWORD in kinds
        else MISSING
    )
    values = convert_fields(
        Given(flags, under=given.read(config) if config else None), fields, "", MISSING, rest
    )
    by_position = [
        name for name, each in target._signature.parameters.items() if each.kind is each.POSITIONAL_ONLY
    ]
    return _inputs.bind(target, [values.pop(name, fields[name].default()) for name in by_position], values)
