"""Preloaded libraries, kept out of sight until the program imports them.

An import changes more than `sys.modules`: it sets variables, adds warning filters and prints. A
parcel holds all of that, so that it happens where the program's own `import` stands.
"""

import os
import sys
import warnings
from types import ModuleType
from typing import Any

from oarlock._rank.libraries import RANK_NOTES, note_rank
from oarlock._rank.step import Changes, Step, apply


class Effects:
    """What one import did to the process."""

    def __init__(self) -> None:
        self.env: Changes = {}
        self.path: list[str] = []
        self.first_filters: list[Any] = []
        self.last_filters: list[Any] = []
        self.warnings: list[warnings.WarningMessage] = []
        self.output = [b"", b""]

    def repeat(self, aloud: bool) -> None:
        apply(os.environ, self.env)
        sys.path.extend(entry for entry in self.path if entry not in sys.path)
        if aloud:
            for fd, data in enumerate(self.output, 1):
                while data:
                    data = data[os.write(fd, data) :]
            for warning in self.warnings:
                warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)
        set_filters([*self.first_filters, *warnings.filters, *self.last_filters])


def set_filters(filters: list[Any]) -> None:
    warnings.filters[:] = dict.fromkeys(filters)  # type: ignore[index]
    warnings._filters_mutated()  # type: ignore[attr-defined]


class Parcel:
    """The packages that one import brought, and what that import depended on."""

    def __init__(self, step: Step) -> None:
        self.step = step
        self.modules: dict[str, ModuleType] = {}
        self.needs: list[Parcel] = []
        # Its own import's, then those of later imports that only added submodules.
        self.effects: list[Effects] = []
        self.env: dict[str, str] = {}
        self.set_meanwhile: Changes = {}
        self.read: set[str] = set()
        self.prefixes: tuple[str, ...] = ()
        self.withheld: frozenset[str] = frozenset()
        self.path: list[str] = []
        self.searched: set[str] = set()
        self.draws_random = False
        self.is_out = False


class Shelf:
    def __init__(self) -> None:
        self.parcels: dict[str, Parcel] = {}

    def hidden(self, package: str) -> Parcel | None:
        parcel = self.parcels.get(package)
        return None if parcel is None or parcel.is_out else parcel

    def with_needs(self, parcel: Parcel) -> list[Parcel]:
        """The hidden parcels that must come out for this one, in order, ending with itself."""
        order: dict[Parcel, None] = {}

        def visit(parcel: Parcel, open_: tuple[Parcel, ...]) -> None:
            if not parcel.is_out and parcel not in order and parcel not in open_:
                for need in parcel.needs:
                    visit(need, (*open_, parcel))
                order[parcel] = None

        visit(parcel, ())
        return list(order)

    def take_out(self, parcel: Parcel, aloud: bool) -> None:
        parcel.is_out = True
        sys.modules.update(parcel.modules)
        for module in RANK_NOTES.keys() & parcel.modules.keys():
            note_rank(module)
        for effects in parcel.effects:
            effects.repeat(aloud)

    def put_back(self) -> None:
        for parcel in self.parcels.values():
            if parcel.is_out:
                parcel.is_out = False
                for name in parcel.modules:
                    sys.modules.pop(name, None)

    def module(self, name: str) -> Any:
        """A module that has been imported, hidden or not, or None."""
        parcel = self.parcels.get(name.partition(".")[0])
        return sys.modules.get(name) or (parcel and parcel.modules.get(name))
