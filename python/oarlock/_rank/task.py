"""Runs a task's function in a rank."""

import atexit
import contextlib
import gc
import itertools
import json
import marshal
import os
import sys
import threading
from typing import Any, NoReturn

from oarlock import _client, _engine, _inputs, _scope
from oarlock._code import constants, parcel
from oarlock._errors import Fatal, IgnoreOutputs, OarlockError
from oarlock._rank import desk, frameworks, interpreter, leaving
from oarlock._rank.program import read_header
from oarlock._rank.sources import Sources
from oarlock._task import Task
from oarlock._values import decode, pickling
from oarlock._values.check import Checker, Mismatch
from oarlock._values.contents import Contents
from oarlock._values.storage import Json

# What the interpreter has before any job begins is no dependency of a job.
_ALWAYS_THERE = frozenset(name.partition(".")[0] for name in sys.modules) | sys.stdlib_module_names


class _Rank:
    def __init__(self, brief: Json) -> None:
        self.brief = brief
        self.place = desk.place()
        self.product: Json = {"value": None, "uses": {}, "bound_to_run": False}
        self._file = open(brief["code"], "rb")  # noqa: SIM115
        self._header = read_header(self._file)
        directory = os.path.dirname(brief["code"])
        with open(f"{directory}/{self._header.snapshot}", "rb") as snapshot:
            files = marshal.loads(snapshot.read())
        reached = [self._header.reached, brief["call"]["reached"]]
        self.sources = Sources(files, reached, self._header.lines, directory, self._compare_constants)
        self._is_loading = True
        _client.use(driver := _client.Driver(brief["driver"]))
        self.scope = _scope.of_rank = _scope.Scope(driver, brief["scope"], files=files)
        decode.is_in_rank = True

    def _compare_constants(self, module: str) -> None:
        """Those of the task's own modules wait until all are imported, since one may add to another's."""
        for (home, name), expected in self._header.constants.items():
            if (
                home == module
                and not self._is_loading
                and constants.differs(home, name, expected, Contents(self.scope.storage))
            ):
                raise Fatal(
                    f"{home}.{name} has another value in the caller than importing {home} gives: it was assigned there,"
                    " or a file that it is read from has changed. Ranks import modules afresh, so pass it as an input"
                )

    def _load(self) -> tuple[Task[..., object], dict[str, Any], dict[str, Any]]:
        storage, results = self.scope.storage, self.brief["results"]
        ours, callers = _engine.PYTHON_VERSION, self.brief["call"]["python"]
        if ours != callers:
            raise Fatal(f"this node has Python {ours} in {sys.executable}, and the caller has {callers}")
        pickling.fills_main = True
        with self._file:
            task, hints = parcel.unpack(self._header, self._file)
        # Another job's functions keep that job's globals.
        pickling.fills_main = False
        values_of = {job: decode.decode(value, storage) for job, value in results.items()}
        pickling.fills_main = True
        values = decode.decode(self.brief["inputs"], storage, values_of.__getitem__)
        pickling.fills_main = self._is_loading = False
        for module in self.sources.modules:
            self._compare_constants(module.__name__)
        return task, hints, values

    def call(self) -> None:
        frameworks.join(self.place)
        task, hints, values = self._load()
        try:
            # The other jobs' results were not there to be checked when this one was submitted.
            if self.brief["results"]:
                _inputs.check(values, task._signature, hints)
        except Mismatch as mismatch:
            raise Fatal(f"{task._name}(): {mismatch}") from None
        args, kwargs = _inputs.Inputs(values, self.brief["call"]["positional"]).arguments()
        try:
            result = task.fn(*args, **kwargs)
        except IgnoreOutputs:
            pass
        else:
            if interpreter.current.is_ours and self._result_may_count():
                self._keep(result, hints.get("return", Any), task._name)
        if spoiled := self.scope.storage.spoiled_file():
            raise Fatal(
                f"{task._name}() wrote to {os.path.basename(spoiled)}, an input that other jobs share; copy it first"
            )

    def _result_may_count(self) -> bool:
        """Once rank 0 has a result, no other will be asked for."""
        # Reading a distributed variable of TensorFlow's takes all workers.
        if self.place["world_size"] == 1 or self.place["engine"]["framework"] == "tensorflow":
            return True
        mark = f"{os.path.dirname(self.brief['code'])}/{self.place['job_id']}.{self.place['attempt']}"
        if self.place["rank"] == 0:
            os.close(os.open(mark, os.O_CREAT))
        return self.place["rank"] == 0 or not os.path.exists(mark)

    def _keep(self, result: object, hint: Any, name: str) -> None:
        try:
            try:
                Checker().check(result, hint, "its result")
            except Mismatch as mismatch:
                raise TypeError(f"{name}(): {mismatch}") from None
            contents = Contents(self.scope.storage)
            stored = _inputs.store_result(result, f"{name}()", contents)
            for data in contents.data:
                passing = os.path.dirname(self.place["workdir"]), self.place["_statedir"]
                if not data.copy and data.location.startswith(passing):
                    raise ValueError(
                        f"{name}(): {data.name} is in the job's workdir or statedir, which goes with the job; leave out copy=False"
                    )
        except (TypeError, ValueError, FileNotFoundError) as error:
            if self.place["rank"] == 0:
                # Training again would end the same way.
                raise Fatal(str(error)) from None
            # Most likely a lower rank's result is the one that counts.
            missing = _Missing(f"rank {self.place['rank']}: {error}")
            stored = _inputs.store_result(missing, name, Contents(self.scope.storage))[0], True
        self.product["value"], self.product["bound_to_run"] = stored

    def keep_exception(self, error: BaseException) -> None:
        """In the most complete form that loads again."""
        for form in pickling.exception_forms(error):
            with contextlib.suppress(Exception):
                value, _ = _inputs.store_result(form, "", Contents(self.scope.storage))
                copy = decode.decode(value, self.scope.storage)
                if type(copy) is type(error) and (form is not error or str(copy) == str(error)):
                    self.product["value"] = value
                    return

    def note_uses(self) -> None:
        # From the end, since touching each name would copy the pages that hold the server's.
        new = {*itertools.takewhile(__name__.__ne__, reversed(sys.modules))} - self.sources.packages
        libraries = {name for name in new if "." not in name and getattr(sys.modules[name], "__spec__", None)}
        names = (libraries | set(self._header.libraries)) - _ALWAYS_THERE
        # Its loader and its tables shape a result, as the rest of it does not.
        names |= {"oarlock"} if new & {"oarlock.torch", "oarlock._table"} else set()
        for uses in {"libraries": dict.fromkeys(names, "")}, *self.sources.uses():
            self.scope.note(uses)
        self.product["uses"] = self.scope.uses


class _Missing:
    """Stands for a result that could not be kept, and raises where it is loaded."""

    def __init__(self, message: str) -> None:
        self.message = message

    def __reduce__(self) -> tuple[object, ...]:
        return _raise, (OarlockError(self.message),)


def _raise(error: Exception) -> None:
    """Stored pickles name this function."""
    raise error


def main() -> None:
    if not sys.flags.safe_path:
        # Python has put the working directory there for `-c`.
        del sys.path[0]
    channel, rank = interpreter.current, _Rank(json.loads(interpreter.brief))
    try:
        rank.call()
    except BaseException as error:
        if not isinstance(error, SystemExit):
            rank.product["value"] = None
            rank.keep_exception(error)
            channel.send("produced", **rank.product)
        raise
    rank.scope.driver.settle()
    rank.note_uses()
    channel.send("produced", **rank.product)
    channel.send("returned", has_result=rank.product["value"] is not None)
    frameworks.leave()
    _exit(rank.sources)


def _exit(sources: Sources) -> NoReturn:
    """Python's own exit, less the taking apart of libraries, which costs a small job most of its time."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit.unregister(interpreter.at_exit)
    atexit._run_exitfuncs()
    # So that the files that the task left open are flushed, and its objects finalised.
    for module in sys.modules["__main__"], *sources.modules:
        sys.modules.pop(module.__name__, None)
    del module
    sources.modules.clear()
    gc.collect()
    leaving.now(0)
