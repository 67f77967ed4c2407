"""Where a value's bytes go, and where they come from."""

import json
from typing import Any

from oarlock import _native
from oarlock._client import Driver
from oarlock._errors import OarlockError
from oarlock._files import Data, Dir, File

Json = dict[str, Any]


def hash_of(*parts: bytes | memoryview) -> str:
    return _native.hash_parts(parts)


class Storage:
    """What it stores stays for as long as the run or job `owner` does. A dry one stores nothing."""

    def __init__(self, driver: Driver, owner: str, is_dry: bool = False) -> None:
        self.driver = driver
        self.owner = owner
        self.is_dry = is_dry
        self._placed: list[_native.Placed] = []

    def put(self, parts: list[bytes | memoryview], known_hash: str | None = None) -> Json:
        name = known_hash or hash_of(*parts)
        if not self.is_dry:
            self.driver.blobs.put(self.owner, name, parts)
        return {"hash": name, "size": sum(map(len, parts))}

    def read(self, blob: Json) -> memoryview:
        """A copy-on-write mapping of its own."""
        try:
            return memoryview(self.driver.blobs.map(blob["hash"], blob["size"]))  # type: ignore[arg-type]
        except OSError as error:
            raise OarlockError(f"a stored value cannot be read: {error}") from None

    def put_data(self, data: Data) -> Json:
        place = {"location": data.location, "is_dir": data.is_dir}
        if not data.copy:
            if data.is_remote:
                return {"reference": {**place, "stamp": self.driver.ask("stamp", **place)}}
            return {"reference": {**place, "stamp": self.driver.blobs.stamp(data.location, data.is_dir)}}
        if data.is_remote:
            return {"tree": self._import(data)}
        owner = None if self.is_dry else self.owner
        return {"tree": json.loads(self.driver.blobs.put_tree(owner, data.location, data.is_dir))}

    def _import(self, data: Data) -> Any:
        return self.driver.ask("import", owner=self.owner, url=data.location, is_dir=data.is_dir)

    def _place(self, tree: Json) -> str:
        self._placed.append(self.driver.blobs.place(self.owner, json.dumps(tree)))
        return self._placed[-1].path

    def load_data(self, entry: Json) -> Data:
        if reference := entry.get("reference"):
            return (Dir if reference["is_dir"] else File)(reference["location"], copy=False)
        return (File if entry["tree"]["directories"] is None else Dir)(self._place(entry["tree"]))

    def fetch(self, data: Data) -> str:
        return self._place(self._import(data))

    def spoiled_file(self) -> str | None:
        """One that this process was given, and that has been written to."""
        return next((str(path) for each in self._placed if (path := self.driver.blobs.spoiled(each))), None)
