"""Reads each array and file of a value once, for its digest and its storing alike."""

from typing import Any

from oarlock._files import Data
from oarlock._values import arrays
from oarlock._values.storage import Json, Storage


class Contents:
    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        # With the array, so that its memory is not reused for another.
        self._arrays: dict[object, tuple[Any, arrays.Content]] = {}
        self.data: dict[Data, Json] = {}
        # Arrays that are in a blob already.
        self.placed: arrays.Placed = {}

    def of_array(self, array: Any) -> arrays.Content:
        if (key := arrays.identity(array)) not in self._arrays:
            self._arrays[key] = array, arrays.content(array)
        return self._arrays[key][1]

    def of_data(self, data: Data) -> Json:
        if data not in self.data:
            self.data[data] = self.storage.put_data(data)
        return self.data[data]
