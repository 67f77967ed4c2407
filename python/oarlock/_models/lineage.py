"""The run, the code and the earlier models that a model comes from."""

import linecache
import os
import sys
from typing import Any

from oarlock import _engine, _scope
from oarlock._rank.reads import place_of
from oarlock._values.storage import Json, Storage

# The versions that this process has loaded, in order.
loaded: dict[str, None] = {}


def _own_files() -> set[str]:
    """A task's files are in `linecache` as they were submitted, and so are a notebook's cells."""
    held = {name for name, entry in linecache.cache.copy().items() if len(entry) > 1 and entry[1] is None}
    main = getattr(sys.modules["__main__"], "__file__", None) or ""
    homes = os.path.join(os.getcwd(), ""), os.path.join(os.path.dirname(os.path.abspath(main or "x")), "")
    imported = (getattr(module, "__dict__", {}).get("__file__") for module in sys.modules.copy().values())
    files = held | {main} | {file for file in imported if isinstance(file, str) and file.startswith(homes)}
    libraries = _engine.PACKAGE + "/", os.path.dirname(os.__file__) + "/"
    return {
        file
        for file in files
        if file.endswith(".py")
        and not file.startswith(libraries)
        and not {"site-packages", "dist-packages"} & set(file.split("/"))
    }


def of_this_process(place: dict[str, Any], storage: Storage) -> Json:
    scope, code = _scope.current(), {}
    for file in sorted(_own_files()):
        if text := "".join(linecache.getlines(file)):
            code[place_of(file)] = storage.put([text.encode(errors="replace")])
    run = place.get("run_id") or (scope and scope.place["run"])
    return {"run": run, "job": place.get("job_id"), "models": list(loaded), "code": code}
