"""A project's source as it was when its job was queued, in place of what the disk has by the time that it starts."""

import linecache
import os
import sys
import types
from collections.abc import Container, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import decode_source, spec_from_file_location

# By real path.
_files: dict[str, bytes] = {}


def read(file: str, most: int = -1) -> bytes:
    if _files and (kept := _files.get(os.path.realpath(file))) is not None:
        return kept
    with open(file, "rb") as source:
        return source.read(most)


def find(files: Container[str], name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    """A module among `files`, for one that has since been deleted."""
    for directory in sys.path if path is None else path:
        stem = os.path.join(os.path.abspath(directory), name.rpartition(".")[2])
        for file in f"{stem}/__init__.py", f"{stem}.py":
            if file in files:
                return spec_from_file_location(name, file)
    return None


def quote(file: str, source: bytes) -> None:
    """Has tracebacks quote the code that runs, whatever the disk holds by then."""
    linecache.cache[file] = (len(source), None, decode_source(source).splitlines(keepends=True), file)


def _compiled(file: str) -> types.CodeType:
    quote(file, source := read(file))
    return compile(source, file, "exec", dont_inherit=True)


class _Deleted:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        return find(_files, name, path)


def install(file: str) -> None:
    """The driver's `cluster/sources.rs` writes the file."""
    data, at = read(file), 0
    while at < len(data):
        path_end = data.index(0, at)
        start = data.index(0, path_end + 1) + 1
        end = start + int(data[path_end + 1 : start - 1])
        _files[os.fsdecode(data[at:path_end])], at = data[start:end], end
    from_disk, names = SourceFileLoader.get_code, set(map(os.path.basename, _files))

    def get_code(loader: SourceFileLoader, fullname: str) -> types.CodeType | None:
        # Resolving the path of each of a library's modules would be slow on a shared file system.
        may_be_kept = os.path.basename(loader.path) in names and "-packages/" not in loader.path
        is_kept = may_be_kept and os.path.realpath(loader.path) in _files
        return _compiled(loader.path) if is_kept else from_disk(loader, fullname)

    SourceFileLoader.get_code = get_code  # type: ignore[method-assign, assignment]
    sys.meta_path.append(_Deleted)


def run_script() -> None:
    """As Python itself would run `sys.argv[0]`."""
    file, main = os.path.join(os.getcwd(), sys.argv[0]), vars(sys.modules["__main__"])
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(file))
    main.update(__file__=file, __cached__=None, __loader__=SourceFileLoader("__main__", file))
    exec(_compiled(file), main)
