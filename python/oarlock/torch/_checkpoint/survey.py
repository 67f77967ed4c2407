"""Finds the newest checkpoint that can be read: in the agents' memory, or else in the store."""

import sys

from oarlock._errors import Fatal
from oarlock.torch import _group
from oarlock.torch._checkpoint.keepers import Json, Keeper
from oarlock.torch._checkpoint.reading import Reader


class Survey:
    """All ranks make it together. `saved` is the index that this process saved last."""

    def __init__(self, keeper: Keeper, saved: int) -> None:
        self._keeper = keeper
        found = _group.together(lambda: (keeper.node, *keeper.newest(saved)))
        self.highest: int = max(taken for *_, taken in found)
        self._listing: Json = {"checkpoints": []}
        newest = max((each for _, each, _ in found if each), key=lambda each: each["index"], default=None)
        self._held = [
            (
                node,
                {int(part): path for part, path in each["parts"].items()}
                if newest and each and each["index"] == newest["index"]
                else {},
            )
            for node, each, _ in found
        ]
        self._in_memory = newest if newest and self._is_usable(newest["world_size"]) else None
        if not self._in_memory:
            self._listing = _group.by_main(keeper.listing)
            self.highest = max([self.highest, *(each["index"] for each in self._listing["checkpoints"])])

    def _is_usable(self, parts: int) -> bool:
        has_own = parts != len(self._held) or all(rank in paths for rank, (_, paths) in enumerate(self._held))
        return has_own and len({part for _, paths in self._held for part in paths}) == parts

    @property
    def is_empty(self) -> bool:
        return not self._in_memory and not any(
            each["manifest"] or each["damage"] for each in self._listing["checkpoints"]
        )

    def open(self) -> tuple[Reader, bool] | None:
        """With whether it is in memory."""
        if self._in_memory:
            return Reader(self._held, self._in_memory["world_size"]), True
        problems = []
        for each in self._listing["checkpoints"]:
            problem = each["damage"] or "its writing was cut short"
            if manifest := each["manifest"]:
                parts = len(manifest["parts"])
                try:
                    return Reader(_group.together(self._fetch, manifest, parts), parts), False
                except ValueError as error:
                    problem = str(error)
            problems.append(f"{self._listing['place']}/{each['name']} is passed over: {problem}")
            if _group.rank() == 0:
                print(f"oarlock: {problems[-1]}", file=sys.stderr)
        if not self.is_empty:
            raise Fatal("no checkpoint can be read; remove them to start from zero:\n" + "\n".join(problems))
        return None

    def _fetch(self, manifest: Json, parts: int) -> tuple[str, dict[int, str]]:
        own = range(_group.rank(), parts, _group.world_size())
        return self._keeper.node, {part: self._keeper.fetch(manifest, part) for part in own}
