"""What `--help` prints after a file and a name."""

import enum
import inspect
import re
import textwrap
import typing
from collections.abc import Iterator
from typing import Any

from oarlock._command.flags import parameters
from oarlock._task import Runnable
from oarlock._values import hints
from oarlock._values.hints import MISSING, Field

_SECTION = re.compile(
    r"^(Args|Arguments|Parameters|Attributes|Returns|Raises):?\n|^:(param|ivar) ", re.MULTILINE
)
_WIDEST_FLAG = 36


def _described(doc: str, name: str) -> str:
    """What a docstring in Google's, Sphinx's or NumPy's style says of a parameter or a field."""
    deeper = r"(?:\n\1[ \t]+\S.*)"
    styles = (
        rf"^([ \t]+){name}(?: \(.*?\))?:(.*{deeper}*)",
        rf"^([ \t]*):(?:param|ivar) (?:\S+ )?{name}:(.*{deeper}*)",
        rf"^([ \t]*){name}(?: : .*)?({deeper}+)",
    )
    found = next(filter(None, (re.search(style, doc, re.MULTILINE) for style in styles)), None)
    return " ".join(found[2].split()) if found else ""


def _rows(
    fields: dict[str, Field], doc: str, path: str, base: Any, depth: int = 0
) -> Iterator[tuple[str, str]]:
    for name, field in fields.items():
        default = field.default() if base is MISSING or base is None else getattr(base, name, MISSING)
        origin, args = hints.parts(field.hint)
        if origin is typing.Union and len(args) == 2 and args[1] is type(None):
            origin = hints.parts(args[0])[0]
        flag = f"--{path}{name.replace('_', '-')}"
        if (inner := hints.fields(origin)) is not None and depth < 4:
            yield from _rows(inner, inspect.getdoc(origin) or "", f"{flag[2:]}.", default, depth + 1)
            continue
        is_enum = isinstance(origin, type) and issubclass(origin, enum.Enum)
        kind = (
            " | ".join(origin.__members__)
            if is_enum
            else "VALUE"
            if origin is Any
            else hints.name_of(field.hint)
        )
        shown = default.name if isinstance(default, enum.Enum) else default
        note = (
            "[required]"
            if default is MISSING and field.is_required
            else ""
            if default is MISSING
            else f"[default: {shown}]"
        )
        usage = f"{flag}, --{path}no-{name.replace('_', '-')}" if origin is bool else f"{flag} <{kind}>"
        yield usage, f"{_described(doc, name)} {note}".strip()


def text(target: Runnable[..., object], file: str, name: str, command: str) -> str:
    doc = inspect.getdoc(target.fn) or ""
    rows = list(_rows(parameters(target), doc, "", MISSING))
    width = min(max((len(flag) for flag, _ in rows), default=0), _WIDEST_FLAG) + 4
    lines = [
        textwrap.fill(about, 110, initial_indent=f"  {flag}  ".ljust(width), subsequent_indent=" " * width)
        or f"  {flag}"
        for flag, about in rows
    ]
    blocks = [
        _SECTION.split(doc)[0].strip(),
        f"Usage: oarlock {command} [OPTIONS] {file} {name}{' [INPUTS]' * bool(rows)}",
        "\n".join(["Inputs:", *lines]) * bool(rows),
        f"`oarlock {command} --help` lists the options.",
    ]
    return "\n\n".join(filter(None, blocks))
