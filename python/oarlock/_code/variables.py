"""Which of this process's variables go to a pod: those that the program has set, and those that its source names."""

import ast
import contextlib
import os
import re
import sys
from collections.abc import Iterable, Iterator
from importlib.util import resolve_name

from oarlock import _client, _native
from oarlock._code.snapshot import Snapshot
from oarlock._rank.libraries import is_own_directory

# In a pod, the names of those that came from the submitter. The others may be the cluster's secrets.
_BROUGHT = "OARLOCK_POD_VARIABLES"


def quoted(source: bytes) -> set[bytes]:
    return set(re.findall(rb"""["'](\w+)(?=["'])""", source))


def _imports(source: bytes, package: str) -> Iterator[str]:
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            with contextlib.suppress(ImportError):
                yield (home := resolve_name("." * node.level + (node.module or ""), package))
                yield from (f"{home}.{each.name}" for each in node.names)


def named(snapshot: Snapshot) -> set[bytes]:
    """The words in quotes in the first-party modules that are loaded, and in those that they may import."""
    files = []
    for name, module in sys.modules.copy().items():
        about = getattr(module, "__dict__", {})
        root = (file := str(about.get("__file__"))).rsplit(
            "/", name.count(".") + 1 + file.endswith("__init__.py")
        )[0]
        if (
            file.endswith(".py")
            and not name.startswith("oarlock")
            and "/lib/python3" not in file
            and is_own_directory(root)
        ):
            files.append((file, about.get("__package__") or ""))
    words, seen = set[bytes](), set[str]()
    for file, package in files:
        with contextlib.suppress(OSError, SyntaxError):
            if file not in seen:
                seen.add(file)
                words |= quoted(source := snapshot.peek(file))
                specs = filter(None, map(snapshot.find, _imports(source, package)))
                files += [
                    (spec.origin, spec.parent or "")
                    for spec in specs
                    if str(spec.origin).endswith(".py") and spec.origin
                ]
    return words


def for_pods(before: dict[bytes, bytes], words: Iterable[bytes], of_profile: Iterable[str]) -> dict[str, str]:
    """`before` are those that this program began with. Where the profile sets one, the shell's gives way."""
    if "OARLOCK_POD" in os.environ:
        words = os.fsencode(os.environ.get(_BROUGHT, "")).split()
    inherited, now = set(words) - set(map(os.fsencode, of_profile)), _client.variables()
    chosen = {name: value for name, value in now.items() if name in inherited or before.get(name) != value}
    going = {os.fsdecode(name): os.fsdecode(value) for name, value in chosen.items()}
    going = {name: value for name, value in going.items() if not _native.is_of_machine(name)}
    return going | {_BROUGHT: " ".join(sorted(going))}
