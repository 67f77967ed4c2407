"""Imports libraries ahead of the program, watching what each import reads and does."""

import contextlib
import gc
import logging
import os
import random
import sys
import warnings
from collections.abc import Iterator
from importlib.machinery import EXTENSION_SUFFIXES, PathFinder
from typing import Any, NoReturn

from oarlock import _native
from oarlock._rank import fork
from oarlock._rank.channel import Channel
from oarlock._rank.imports import Importer
from oarlock._rank.libraries import FORK_SAFE_THREADS, RANK_NOTES, Origin, watched_prefixes
from oarlock._rank.program import Program
from oarlock._rank.shelf import Effects, Parcel, set_filters
from oarlock._rank.step import Step, apply, changes


def preload(
    channel: Channel,
    program: Program,
    importer: Importer,
    steps: list[Any],
    withheld: list[str],
    to_fork: bool,
) -> None:
    """Puts the steps' libraries on the shelf and answers the agent. Exits if one spoils this process."""
    # Collecting takes a quarter of PyTorch's import time, and after a fork it would copy every page.
    gc.disable()
    main = vars(sys.modules["__main__"])
    if program.kind == "script":
        # Some libraries take its absence for an interactive session.
        main["__file__"] = os.path.join(os.getcwd(), program.target)
    for index, step in enumerate(steps):
        _Import(channel, index, Step.from_wire(step), importer, frozenset(withheld), to_fork).run()
    main.pop("__file__", None)
    gc.freeze()
    gc.enable()
    channel.send("preloaded")


class _Import:
    def __init__(
        self,
        channel: Channel,
        index: int,
        step: Step,
        importer: Importer,
        withheld: frozenset[str],
        to_fork: bool,
    ) -> None:
        self._channel = channel
        self._index = index
        self._step = step
        self._importer = importer
        self._shelf = importer.shelf
        self._to_fork = to_fork
        self._libraries: set[str] = set()
        self._effects = Effects()
        self._parcel = Parcel(step)
        self._parcel.withheld = withheld

    def _spoil(self, how: str) -> NoReturn:
        """Leaves at once: an exception could be caught by the library, which would then run on."""
        self._channel.send("spoiled", step=self._index, reason=f"importing {self._step.module} {how}")
        os._exit(0)

    def run(self) -> None:
        with self._as_the_program_will_be():
            is_new = self._step.package not in sys.modules and not self._shelf.hidden(self._step.package)
            modules, files = set(sys.modules), _open_files()
            python_state, other_states = random.getstate(), self._generator_states()
            with self._watching_variables(), self._watching_searches(), self._recording_effects():
                self._import()
            self._parcel.draws_random = random.getstate() != python_state
            if (self._parcel.draws_random and self._step.seeded) or any(
                state != other_states.get(name, state) for name, state in self._generator_states().items()
            ):
                self._spoil("draws from a random generator that the program may have seeded")
            self._check_resources(files)
            self._shelve([name for name in sys.modules if name not in modules], is_new)

    def _import(self) -> None:
        step = self._step
        try:
            __import__(step.module)
            for name in step.names:
                # A name that is missing is the program's to find out about.
                if not hasattr(sys.modules[step.module], name):
                    with contextlib.suppress(ModuleNotFoundError):
                        __import__(f"{step.module}.{name}")
        except BaseException as error:
            missing = error.name if isinstance(error, ModuleNotFoundError) else None
            if not (missing and f"{step.module}.".startswith(f"{missing}.")):
                self._spoil(f"raised {type(error).__name__}")

    @contextlib.contextmanager
    def _as_the_program_will_be(self) -> Iterator[None]:
        env, path, filters = dict(os.environ), list(sys.path), list(warnings.filters)
        for package in self._step.after:
            self._importer.take_out(package)
        apply(os.environ, self._step.env)
        sys.path[:] = self._step.path or sys.path
        handler = logging.NullHandler()
        if self._step.logging:
            logging.root.addHandler(handler)
        self._parcel.env, self._parcel.path = dict(os.environ), list(sys.path)
        yield
        logging.root.removeHandler(handler)
        self._shelf.put_back()
        apply(os.environ, changes(os.environ, env))
        sys.path[:] = path
        set_filters(filters)

    @contextlib.contextmanager
    def _watching_variables(self) -> Iterator[None]:
        environ = type(os.environ)
        get = environ.__getitem__

        def watched(mapping: Any, key: Any) -> Any:
            frame = sys._getframe(1)
            # Going through all variables is no interest in any one of them.
            if frame.f_code.co_name not in ("__iter__", "copy") and isinstance(key, str | bytes):
                name = os.fsdecode(key)
                self._parcel.read.add(name)
                while frame.f_back and frame.f_code.co_filename.startswith("<frozen"):
                    frame = frame.f_back
                if name in self._parcel.withheld and frame.f_globals.get("__name__") not in RANK_NOTES:
                    self._spoil(f"reads {name}")
            return get(mapping, key)

        environ.__getitem__ = watched  # type: ignore[method-assign]
        yield
        environ.__getitem__ = get  # type: ignore[method-assign]

    @contextlib.contextmanager
    def _watching_searches(self) -> Iterator[None]:
        def on_search(package: str, origin: Origin) -> None:
            self._parcel.searched.add(package)
            if origin == "library":
                self._libraries.add(package)
            # A plain directory, such as `data` or `wandb`, is found as a package but holds no code.
            elif origin == "own" and not _is_plain_directory(package):
                self._spoil(f"would run the program's own module {package}")

        self._importer.on_search = on_search
        yield
        self._importer.on_search = None

    @contextlib.contextmanager
    def _recording_effects(self) -> Iterator[None]:
        effects, module = self._effects, vars(warnings)
        filters, show = list(warnings.filters), module["_showwarnmsg_impl"]
        module["_showwarnmsg_impl"] = effects.warnings.append
        streams = {fd: (os.dup(fd), _native.memory_file("output")) for fd in (1, 2)}
        for fd, (_, memory) in streams.items():
            os.dup2(memory, fd)
        yield
        for fd, (real, memory) in streams.items():
            effects.output[fd - 1] = os.pread(memory, os.fstat(memory).st_size, 0)
            os.dup2(real, fd)
            os.close(real)
            os.close(memory)
        module["_showwarnmsg_impl"] = show
        now = list(warnings.filters)
        first_old = next((at for at, entry in enumerate(now) if entry in filters), len(now))
        effects.first_filters = now[:first_old]
        effects.last_filters = [entry for entry in now[first_old:] if entry not in filters]
        effects.env = self._parcel.set_meanwhile = changes(self._parcel.env, os.environ)
        effects.path = [entry for entry in sys.path if entry not in self._parcel.path]

    def _generator_states(self) -> dict[str, object]:
        states: dict[str, object] = {}
        if numpy_random := self._shelf.module("numpy.random"):
            _, key, position, *_ = numpy_random.get_state()
            states["numpy"] = key.tobytes(), position
        if torch := self._shelf.module("torch"):
            states["torch"] = torch.default_generator.get_state().tolist()
        return states

    def _check_resources(self, files_before: set[str]) -> None:
        torch = self._shelf.module("torch")
        if torch and torch.cuda.is_initialized():
            self._spoil("starts CUDA")
        if not self._to_fork:
            return
        # This also catches a mere `cuInit`, which opens /dev/nvidiactl.
        for file in _open_files() - files_before - {"/dev/null", "/dev/urandom"}:
            self._spoil(f"keeps {file} open")
        if _other_threads():
            # OpenBLAS ends its threads at a fork and starts them again when they are needed.
            if not (child := fork.quietly()):
                os._exit(0)
            os.waitpid(child, 0)
            if _other_threads():
                self._spoil("starts a thread")

    def _shelve(self, names: list[str], is_new: bool) -> None:
        """A step that brought no package of its own joins the parcel that was opened last."""
        shelf, parcel = self._shelf, self._parcel
        needs = [each for each in dict.fromkeys(shelf.parcels.values()) if each.is_out]
        if not is_new:
            if not needs:
                return
            parcel = needs[-1]
        parcel.needs += [need for need in needs if need is not parcel and need not in parcel.needs]
        parcel.effects.append(self._effects)
        parcel.is_out = True
        packages = {name for name in self._libraries if getattr(sys.modules.get(name), "__spec__", None)}
        for package in packages:
            shelf.parcels.setdefault(package, parcel)
        native = set()
        for name in names:
            package, module = name.partition(".")[0], sys.modules[name]
            if owner := shelf.parcels.get(package):
                owner.modules[name] = module
            # Through `vars`, since asking a lazy module for an attribute may import more.
            if str(getattr(module, "__dict__", {}).get("__file__")).endswith(tuple(EXTENSION_SUFFIXES)):
                native.add(package)
        self._parcel.prefixes = watched_prefixes(packages, native & packages)


def _is_plain_directory(package: str) -> bool:
    spec = PathFinder.find_spec(package)
    return spec is not None and spec.origin is None


def _open_files() -> set[str]:
    files = set()
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            files.add(os.readlink(f"/proc/self/fd/{fd}"))
    return files


def _other_threads() -> bool:
    for thread in set(os.listdir("/proc/self/task")) - {str(os.getpid())}:
        with contextlib.suppress(OSError), open(f"/proc/self/task/{thread}/comm") as name:
            if name.read().strip() not in FORK_SAFE_THREADS:
                return True
    return False
