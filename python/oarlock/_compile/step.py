"""One step of an exported pipeline. It runs its call on this machine, and writes the run's id to a file."""

import json
import os
import sys
import tempfile
from typing import Any

from oarlock import _calls, _client, _inputs
from oarlock._command import FAILED_RUN, SUCCESS, loading
from oarlock._compile.placeholders import Path, follow
from oarlock._errors import OarlockError
from oarlock._job import Job
from oarlock._run import Manner
from oarlock._values.decode import decode
from oarlock._values.storage import Storage

# By their numbers in the trace, those of the steps that this one takes results from.
_jobs: dict[int, Job[Any]] = {}


def job_of(call: int) -> Job[Any]:
    """Stored pickles name this function."""
    return Job._known(_jobs[call].id)


def result_of(call: int, path: Path) -> object:
    """Stored pickles name this function."""
    return follow(_jobs[call].result(), path)


def _run(call: dict[str, Any], runs: list[str], root: str) -> str:
    os.environ.update(OARLOCK_STORE=call["store"], OARLOCK_ON="")
    for setting, names in (
        ("endpoint", "AWS_ENDPOINT_URL_S3 AWS_ENDPOINT_URL AWS_ENDPOINT"),
        ("region", "AWS_REGION AWS_DEFAULT_REGION"),
    ):
        if call[setting] and not os.environ.keys() & names.split():
            os.environ[names.split()[0]] = call[setting]
    _client.use(driver := _client.driver())
    driver.ask("fetch", owner=call["run"], value=call["value"], source=call["source"], into=root)
    file, directory, *path = (
        os.path.normpath(os.path.join(root, each))
        for each in (call["file"], call["directory"], *call["path"])
    )
    os.makedirs(directory, exist_ok=True)
    os.chdir(directory)
    loading.script(file, [*path, *sys.path])
    _jobs.update(zip(call["sources"], map(Job, runs), strict=True))
    target, args, kwargs = decode(call["value"], Storage(driver, call["run"]))
    began: list[str] = []
    _calls.start(target, _inputs.bind(target, args, kwargs), Manner(is_command=True, on_begin=began.append))
    return began[0]


def main() -> int:
    out, call, *runs = sys.argv[1:]
    try:
        with tempfile.TemporaryDirectory() as root, open(out, "w") as file:
            file.write(run := _run(json.loads(call), runs, root))
    except OarlockError as error:
        print("error:", error, file=sys.stderr)
        return FAILED_RUN
    print(f"oarlock: `oarlock get {run}` fetches the result", file=sys.stderr)
    return SUCCESS


if __name__ == "__main__":
    # Under its own name, since the user's file becomes `__main__`.
    from oarlock._compile import step

    sys.exit(step.main())
