"""A data set of array columns, mapped from files."""

import fcntl
import operator
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from oarlock import _native
from oarlock._files import Data, Dir, File

_ENDINGS = (
    ".parquet",
    ".parq",
    ".pq",
    ".arrow",
    ".arrows",
    ".feather",
    ".ipc",
    ".npy",
    ".gz",
    ".idx",
    "ubyte",
)


class Table:
    """Reads Parquet or Arrow, as one file or a directory of them, and `.npy` or IDX, as one file for each column.

    A row is a tuple in column order, of NumPy arrays and numbers, `bytes` or `str`. The path may be an `s3://` URL.
    """

    __module__ = "oarlock"

    def __init__(self, path: str | os.PathLike[str], columns: Sequence[str] | None = None) -> None:
        if not isinstance(path, Data):
            text = os.fspath(path)
            is_file = text.lower().endswith(_ENDINGS) if "://" in text else not os.path.isdir(text)
            path = (File if is_file else Dir)(text, copy=False)
        self._data = path
        wanted = [columns] if isinstance(columns, str) else None if columns is None else list(columns)
        self._table = _native.Table(_local(path), wanted)
        self._columns = self._table.columns

    @property
    def columns(self) -> list[str]:
        return [name for name, *_ in self._columns]

    def __len__(self) -> int:
        return self._table.rows

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        if not -len(self) <= (index := operator.index(index)) < len(self):
            raise IndexError(f"there is no row {index}: the table has {len(self)}")
        return tuple(self._value(column, index % len(self)) for column in range(len(self._columns)))

    def _value(self, column: int, index: int) -> Any:
        (_, dtype, shape, size), data = self._columns[column], self._table.row(column, index)
        if size is None:
            return data.decode() if dtype == "str" else data
        return np.frombuffer(bytearray(data), dtype).reshape(shape)[()]

    def __reduce__(self) -> tuple[object, ...]:
        return Table, (self._data, self.columns)

    def __repr__(self) -> str:
        return f"Table({self._data.location!r}, columns={self.columns})"

    @staticmethod
    def write(path: str | os.PathLike[str], /, **arrays: Any) -> File:
        """Writes a `.parquet` or `.arrow` file. Each keyword is a column: an array, a tensor, or a list of `bytes` or `str`."""
        if "://" in os.fspath(path):
            raise ValueError(
                f"a table is written to a disk, not to {path}; return the File from a task to store it"
            )
        lengths = {name: len(values) for name, values in arrays.items()}
        if len(set(lengths.values())) != 1:
            raise ValueError(f"a table needs columns of one length, and got {lengths or 'none'}")
        _native.write_table(
            os.fspath(path), max(lengths.values()), [_column(*each) for each in arrays.items()]
        )
        return File(path)


def _local(data: Data) -> str:
    if not data.is_remote:
        return data.location
    # The first rank of a machine downloads it, and the others then find it there.
    lock = os.open(_native.tables_directory(), os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        return os.fspath(data)
    finally:
        os.close(lock)


def _column(name: str, values: Any) -> tuple[str, str, list[int], list[Any]]:
    for kind in (bytes, str) if len(values) and not hasattr(values, "detach") else ():
        if all(isinstance(value, kind) for value in values):
            return name, kind.__name__, [], [value.encode() if kind is str else value for value in values]
    array = np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)
    if array.dtype.kind not in "biuf" or array.dtype.itemsize > 8 or 0 in array.shape[1:]:
        raise TypeError(
            f"the column {name} must hold numbers, arrays of one shape, bytes or str, and is {array.dtype} {array.shape}"
        )
    array = np.ascontiguousarray(array, array.dtype.newbyteorder("="))
    return name, array.dtype.name, list(array.shape[1:]), [array.reshape(-1).view("u1")]
