"""A command's own options, which may stand among the inputs of what it runs."""

import argparse
from typing import Any, NoReturn

from oarlock._command import WRONG_CALL, flags


class Parser(argparse.ArgumentParser):
    def __init__(self) -> None:
        super().__init__(add_help=False, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        self.exit(WRONG_CALL, f"error: {message}\n")

    def among(self, words: list[str]) -> dict[str, Any]:
        """Up to a `--`. The rest are the "words"."""
        end = [*words, "--"].index("--")
        for action in self._actions * flags.wants_help(words):
            action.required = False
        known, rest = self.parse_known_args(words[:end])
        return vars(known) | {"words": rest + words[end:]}
