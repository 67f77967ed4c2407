"""What each node of `oarlock doctor`'s job finds out about itself."""

import datetime
import http.client
import importlib.metadata
import importlib.util
import json
import os
import platform
import shutil
import socket
import sys
import time
from typing import Any

from oarlock import _client
from oarlock._context import context
from oarlock._files import File
from oarlock._rank import desk

PATIENCE = 20
Facts = dict[str, Any]


def software() -> Facts:
    versions = {
        name: importlib.metadata.version(name)
        for name in ("oarlock", "torch")
        if importlib.util.find_spec(name)
    }
    return {"python": platform.python_version(), "executable": sys.executable, **versions}


def _board(method: str, key: str, body: str | None = None) -> bytes | None:
    """The coordinator's store for Horovod, which takes plain HTTP."""
    variables = desk.place()["engine"]["horovod"]
    host, port = (variables[f"HOROVOD_GLOO_RENDEZVOUS_{name}"] for name in ("ADDR", "PORT"))
    connection = http.client.HTTPConnection(host, int(port), timeout=PATIENCE)
    connection.request(method, f"/doctor/{key}", body)
    reply = connection.getresponse()
    return reply.read() if reply.status == 200 else None


def _gather(name: str, value: object) -> list[Any]:
    _board("PUT", f"{name}{context().rank}", json.dumps(value))
    values = []
    for rank in range(context().world_size):
        while (found := _board("GET", f"{name}{rank}")) is None:
            time.sleep(0.05)
        values.append(json.loads(found))
    return values


def _reach_next() -> str | None:
    """Ranks reach each other on ports that the kernel picks, and a firewall may pass only the coordinator's."""
    with socket.create_server(("", 0)) as server:
        peers = _gather(
            "port", [os.environ.get("OARLOCK_POD_IP", socket.gethostname()), server.getsockname()[1]]
        )
        host, port = peers[(context().rank + 1) % len(peers)]
        try:
            socket.create_connection(
                ("localhost" if host == socket.gethostname() else host, port), PATIENCE
            ).close()
        except OSError as error:
            return f"{host}: {error}"
        finally:
            _gather("tried", None)
    return None


def _with_torch() -> Facts:
    import torch
    import torch.distributed as dist

    facts: Facts = {"usable_gpus": torch.cuda.device_count() if torch.cuda.is_available() else 0}
    try:
        dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=PATIENCE))
        dist.all_reduce(torch.ones(1))
        dist.destroy_process_group()
    except RuntimeError as error:
        facts["collective"] = str(error).partition("\n")[0]
    return facts


def doctor(sample: File) -> list[Facts]:
    granted = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    facts = software() | {
        "node": socket.gethostname(),
        "sample": sample.read_text(),
        "granted_gpus": len(granted.split(",")) if granted else 0,
        "shared_memory": shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 0,
        "unreached": _reach_next(),
        "submits": bool(shutil.which("sbatch")) or "SLURM_JOB_ID" not in os.environ,
        "refusal": _client.driver().ask("rights") if "OARLOCK_POD" in os.environ else None,
    }
    if all(_gather("torch", "torch" in facts)):
        facts |= _with_torch()
    return _gather("facts", facts)
