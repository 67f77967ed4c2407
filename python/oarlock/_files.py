"""Paths that travel by content."""

import os
from pathlib import Path
from typing import IO, Any, ClassVar


class Data:
    """What `File` and `Dir` have in common. `location` is the absolute path, or the `s3://` URL."""

    is_dir: ClassVar[bool]

    def __init__(self, path: str | os.PathLike[str], copy: bool = True) -> None:
        location = path.location if isinstance(path, Data) else os.fsdecode(path)
        if not location:
            raise ValueError(f"{type(self).__name__} needs a path, and got an empty one")
        self.location: str = location if "://" in location else str(Path(location).absolute())
        self.copy = copy
        self._fetched: str | None = None

    @property
    def is_remote(self) -> bool:
        return not self.location.startswith("/")

    def __fspath__(self) -> str:
        """A URL is downloaded when it is first used as a path."""
        if self.is_remote and self._fetched is None:
            from oarlock._scope import any_storage

            self._fetched = any_storage().fetch(self)
        return self._fetched or self.location

    @property
    def path(self) -> Path:
        return Path(self)

    @property
    def name(self) -> str:
        return Path(self.location).name

    def __str__(self) -> str:
        return self.location

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.location!r}{'' if self.copy else ', copy=False'})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Data) and self.__reduce__() == other.__reduce__()

    def __hash__(self) -> int:
        return hash(self.location)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.location, self.copy)

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> dict[str, object]:
        return {"type": "is-instance", "cls": cls}


class File(Data):
    """A file that a task gets, under its own name and read-only, as it was when the task was called.

    With `copy=False` it stays where it is, and is known by its size and time, or by its version on S3.
    """

    __module__ = "oarlock"
    is_dir = False

    def open(self, mode: str = "r", **options: Any) -> IO[Any]:
        return self.path.open(mode, **options)

    def read_bytes(self) -> bytes:
        return self.path.read_bytes()

    def read_text(self, encoding: str = "utf-8") -> str:
        return self.path.read_text(encoding)


class Dir(Data):
    """A directory and all below it, which travels as a `File` does. Links are followed."""

    __module__ = "oarlock"
    is_dir = True

    def __truediv__(self, name: str | os.PathLike[str]) -> Path:
        return self.path / name
