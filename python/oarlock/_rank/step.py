"""One import to do ahead of time, and the state that the program is in when it reaches it."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from oarlock._rank.libraries import SHAREABLE

Changes = dict[str, str | None]


class Step(NamedTuple):
    module: str
    # As in `from module import names`, which makes a lazy package import more.
    names: list[str]
    # The packages that the program has imported by then.
    after: list[str]
    # The variables that it has changed.
    env: Changes
    # Its `sys.path`, if known to have changed.
    path: list[str] | None = None
    # The root logger has a handler.
    logging: bool = False
    # It has seeded `random`.
    seeded: bool = False

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]

    def to_wire(self) -> dict[str, object]:
        return {"module": self.module, "shareable": self.package in SHAREABLE, "conditions": json.dumps(self)}

    @staticmethod
    def from_wire(step: Mapping[str, Any]) -> "Step":
        return Step(*json.loads(step["conditions"]))


def changes(before: Mapping[str, str], after: Mapping[str, str]) -> Changes:
    names = sorted(before.keys() | after.keys())
    return {name: after.get(name) for name in names if before.get(name) != after.get(name)}


def apply(env: Any, changed: Changes) -> None:
    for name, value in changed.items():
        if value is None:
            env.pop(name, None)
        else:
            env[name] = value
