"""Notes the files and variables that first-party modules read as they are imported, since their constants
and defaults come from those."""

import contextlib
import os
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from oarlock import _native

_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/", "/run/")
_STANDARD = os.path.dirname(os.__file__)


def place_of(path: str | bytes | os.PathLike[str]) -> str:
    """Below the working directory it is relative, so that another checkout looks at its own."""
    return os.path.abspath(os.fsdecode(path)).removeprefix(os.path.join(os.getcwd(), ""))


class Reads:
    """`counts` tells whether a module's line can matter to the task."""

    def __init__(self, counts: Callable[[str, int], bool], noted: Callable[[], None]) -> None:
        self.files: dict[str, str] = {}
        self.variables: dict[str, str] = {}
        self._counts = counts
        self._noted = noted
        self._importing: list[str] = []
        self._is_hooked = False

    @contextlib.contextmanager
    def of_import(self, module: str) -> Iterator[None]:
        if not self._is_hooked:
            self._is_hooked = True
            sys.addaudithook(self._audit)
        environ = type(os.environ)
        get = environ.__getitem__

        def watched(mapping: Any, key: Any) -> Any:
            frame: types.FrameType | None = sys._getframe(1)
            # Libraries' own settings are left out, and so is going through all variables.
            while (
                frame
                and frame.f_code.co_filename.startswith("<frozen")
                and frame.f_code.co_name != "__iter__"
            ):
                frame = frame.f_back
            if (
                frame
                and "-packages/" not in frame.f_code.co_filename
                and not frame.f_code.co_filename.startswith(("<frozen", _STANDARD))
                and self._is_ours(frame)
            ):
                self.variables[os.fsdecode(key)] = ""
                self._noted()
            return get(mapping, key)

        self._importing.append(module)
        if len(self._importing) == 1:
            environ.__getitem__ = watched  # type: ignore[method-assign]
        try:
            yield
        finally:
            self._importing.pop()
            environ.__getitem__ = get  # type: ignore[method-assign]

    def _is_ours(self, frame: types.FrameType | None) -> bool:
        """A first-party module's top level has brought this about, and not a library's, or an import itself."""
        while frame and frame.f_code.co_name != "<module>":
            if frame.f_code.co_filename.startswith("<frozen importlib"):
                return False
            frame = frame.f_back
        name = frame.f_globals.get("__name__") if frame else None
        return frame is not None and name in self._importing and self._counts(name, frame.f_lineno)

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if not self._importing or event not in ("open", "os.listdir", "os.scandir"):
            return
        is_read = event != "open" or args[2] & os.O_ACCMODE == os.O_RDONLY
        if is_read and isinstance(args[0], str | bytes | os.PathLike) and self._is_ours(sys._getframe(1)):
            # With a slash, it stands for the directory's names alone.
            place = place_of(args[0]) + ("" if event == "open" else "/")
            if (
                not place.startswith((*_SYSTEM, _STANDARD))
                and "-packages/" not in place
                and place not in self.files
            ):
                self.files[place] = _native.fingerprint(place)
                self._noted()
