"""The import hook: hands out preloaded libraries when they fit, and notes the others for next time."""

import atexit
import builtins
import copy
import os
import random
import sys
import time
from collections.abc import Callable, Sequence
from importlib.machinery import BuiltinImporter, ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from oarlock._rank.channel import Channel
from oarlock._rank.libraries import Origin, classify, origin_of
from oarlock._rank.reach import may_repeat
from oarlock._rank.shelf import Parcel, Shelf
from oarlock._rank.step import Step, changes


class Importer:
    """A meta path finder. While libraries are being preloaded, `on_search` hears of each package."""

    def __init__(self, shelf: Shelf) -> None:
        self.shelf = shelf
        self.on_search: Callable[[str, Origin], None] | None = None
        self._rank: _Rank | None = None
        sys.meta_path.insert(0, self)

    def start(self, channel: Channel, reaches: dict[str, int] | None) -> None:
        """From here on the program runs. `reaches` is given if its imports are to be learned."""
        if reaches is None and not self.shelf.parcels:
            sys.meta_path.remove(self)
        else:
            self._rank = _Rank(self, channel, reaches)
            self._retire_if_done()

    def _retire_if_done(self) -> None:
        if (
            self._rank
            and not self._rank.learning
            and all(parcel.is_out for parcel in self.shelf.parcels.values())
        ):
            # A new list, since an import may be going through the old one.
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if self.shelf.hidden(name):
            return self._shelved_spec(name)
        if self.on_search and path is None:
            origin, spec = origin_of(name, after=self)
            self.on_search(name, origin)
            return spec
        if self._rank and self._rank.learning:
            self._rank.learn(name, path)
        return None

    def _shelved_spec(self, name: str) -> ModuleSpec | None:
        spec: ModuleSpec = copy.copy(self.shelf.module(name).__spec__)
        spec.loader = _Loader(spec.loader, lambda: self.take_out(name))  # type: ignore[assignment]
        return spec

    def take_out(self, package: str) -> None:
        if parcel := self.shelf.hidden(package):
            for each in self.shelf.with_needs(parcel):
                if self._rank:
                    self._rank.admit(each)
                self.shelf.take_out(each, aloud=self._rank is not None)
            self._retire_if_done()


class _Loader:
    """Merely finding a package must not bring it out, so that waits for the loader."""

    def __init__(self, real: object, take_out: Callable[[], None]) -> None:
        self._real = real
        self._take_out = take_out

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        # `import` returns what it finds in `sys.modules` afterwards. A lazy loader keeps `module`.
        name = module.__name__
        self._take_out()
        vars(module).update(vars(sys.modules[name]))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


def _has_log_handler() -> bool:
    logging = sys.modules.get("logging")
    return bool(getattr(getattr(logging, "root", None), "handlers", None))


def _random_key() -> object:
    """Changes when `random` is seeded, but not with each draw."""
    return random.getstate()[1][1]


class _Rank:
    """Compares the running program with the state that it started in."""

    def __init__(self, importer: Importer, channel: Channel, reaches: dict[str, int] | None) -> None:
        self.learning = reaches is not None
        self._reaches = reaches or {}
        self._directory = os.path.realpath("/proc/self/cwd")
        self._importer = importer
        self._channel = channel
        self._env = dict(os.environ)
        self._hooks = self._import_hooks()
        self._cpus = os.sched_getaffinity(0)
        random.random()
        self._random_key = _random_key()
        self._imported: list[str] = []
        self._importing = ""
        self._exiting = False
        # Preloaded libraries' exit handlers run even if the program never imported them.
        atexit.register(setattr, self, "_exiting", True)

    def _import_hooks(self) -> list[object]:
        ahead = sys.meta_path[: sys.meta_path.index(BuiltinImporter)]
        return [builtins.__import__, *(finder for finder in ahead if finder is not self._importer)]

    def _disturbance(self) -> str | None:
        """A change that could matter to any import, and that preloading cannot reproduce."""
        torch = sys.modules.get("torch")
        if sys.stdout is not sys.__stdout__ or sys.stderr is not sys.__stderr__:
            return "replaced sys.stdout or sys.stderr"
        # setuptools' hook comes and goes, and concerns only `distutils`.
        if any(
            hook not in self._hooks and "Distutils" not in type(hook).__name__
            for hook in self._import_hooks()
        ):
            return "installed an import hook"
        if os.path.realpath("/proc/self/cwd") != self._directory:
            return "changed its directory"
        if os.sched_getaffinity(0) != self._cpus:
            return "changed its CPU affinity"
        if torch and hasattr(torch, "get_default_dtype") and torch.get_default_dtype() != torch.float32:
            return "changed PyTorch's default dtype"
        return None

    def _misfit(self, parcel: Parcel) -> str | None:
        for name, value in changes(parcel.env, os.environ).items():
            matters = name in parcel.read or name.startswith(parcel.prefixes)
            # The libraries that its own import pulled in come out before it, with what they set.
            if matters and name not in parcel.withheld and (name, value) not in parcel.set_meanwhile.items():
                return f"changed {name}"
        if sys.path != parcel.path:
            for package in parcel.searched:
                if _location(package, sys.path) != _location(package, parcel.path):
                    return f"changed where sys.path finds {package}"
        if _has_log_handler() != parcel.step.logging:
            return "configured logging"
        if parcel.draws_random and _random_key() != self._random_key:
            return "seeded random"
        return self._disturbance()

    def admit(self, parcel: Parcel) -> None:
        """Returns only if the parcel is what importing it now would give."""
        package = parcel.step.package
        if not self._exiting and (misfit := self._misfit(parcel)):
            reason = f"the program {misfit} before it imported {package}"
            alone = self._channel.is_ours and not _has_peers()
            self._channel.send_from_any_process("stale", reason=reason, alone=alone)
            if alone:
                os._exit(1)
            # Others depend on this process, so the agent has the whole gang start over.
            while True:
                time.sleep(60)
        self._imported.append(package)

    def learn(self, name: str, path: Sequence[str] | None) -> None:
        """Tells the agent of a library that the program itself imports."""
        if getattr(getattr(sys.modules.get(self._importing), "__spec__", None), "_initializing", False):
            return
        package = name.partition(".")[0]
        if path is None:
            if origin_of(name, after=self._importer)[0] != "library" or _is_probe():
                return
            self._importing = name
            # Should the package not fit next time, a rank with peers would take the whole gang with it.
            if self._disturbance() or _has_peers():
                return
        else:
            spec = getattr(sys.modules.get(package), "__spec__", None)
            if not spec or classify(spec) != "library" or _is_probe():
                return
            self._importing = name
            known = package in self._imported or package in self._importer.shelf.parcels
            if not known or not PathFinder.find_spec(name, path):
                return
        if not may_repeat(name, self._reaches):
            return
        env, seeded = changes(self._env, os.environ), _random_key() != self._random_key
        step = Step(name, [], list(self._imported), env, list(sys.path), _has_log_handler(), seeded)
        self._channel.send("imported", **step.to_wire())
        if path is None:
            self._imported.append(name)


def _is_probe() -> bool:
    """The caller only asks whether the module exists, with `importlib.util.find_spec`."""
    frame = sys._getframe(3)
    return frame.f_back is None or frame.f_back.f_code.co_name != "_find_and_load_unlocked"


def _location(package: str, path: list[str]) -> str | None:
    spec = PathFinder.find_spec(package, path)
    return spec.origin if spec else None


def _has_peers() -> bool:
    is_initialized = getattr(sys.modules.get("torch.distributed"), "is_initialized", None)
    return bool(is_initialized and is_initialized())
