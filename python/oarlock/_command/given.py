"""Inputs as the user wrote them, in flags or in a file, before their types are known."""

import json
from dataclasses import dataclass
from typing import Any

from oarlock import _native
from oarlock._command import WrongCall


@dataclass
class Given:
    """`content` is text, a list, or a mapping. `where` is a file and line, or empty for a flag."""

    content: "str | list[Given] | dict[str, Given]"
    where: str = ""
    is_quoted: bool = False
    # It is a whole word of the command line, so it may hold a list or a mapping.
    is_word: bool = False
    # The mapping of a file that these flags add to.
    under: "Given | None" = None

    def refuse(self, problem: str) -> WrongCall:
        return WrongCall(f"{self.where}: {problem}" if self.where else problem)


def _from_node(node: dict[str, Any], file: str, line: int | None = None) -> Given:
    where = file and f"{file}:{line or node['line']}"
    if "map" in node:
        return Given({key: _from_node(value, file, its_line) for key, its_line, value in node["map"]}, where)
    if "list" in node:
        return Given([_from_node(item, file) for item in node["list"]], where)
    return Given(node["quoted" if "quoted" in node else "bare"], where, is_quoted="quoted" in node)


def read(file: str) -> Given:
    try:
        given = _from_node(json.loads(_native.read_config(file)), file)
    except ValueError as error:
        raise WrongCall(str(error)) from None
    if not isinstance(given.content, dict):
        raise given.refuse("the file must map the inputs' names to their values")
    return given


def inline(word: str, name: str) -> Given:
    """Such as `[1, 2]` or `{lr: 0.1}`."""
    try:
        return _from_node(json.loads(_native.parse_inline(word)), "")
    except ValueError as error:
        raise WrongCall(f"{name}: {error}") from None
