"""What a task's rank does for its framework, before the function and after it."""

import atexit
import importlib
import os
import sys
from typing import Any

from oarlock._errors import Fatal
from oarlock._rank import leaving


def join(place: dict[str, Any]) -> None:
    """Comes before the task is loaded, since a module's first array would start JAX alone."""
    if place["engine"]["framework"] != "jax":
        return
    try:
        jax = importlib.import_module("jax")
    except ImportError as error:
        raise Fatal(
            f"a Jax gang needs jax, which cannot be imported ({error}); `pip install jax` installs it"
        ) from error
    own_gpus = place["engine"]["local_devices"]
    jax.distributed.initialize(
        os.environ["JAX_COORDINATOR_ADDRESS"],
        place["world_size"],
        place["rank"],
        own_gpus,
        cluster_detection_method="deactivate",
    )
    atexit.register(_skip_farewell)


def _skip_farewell() -> None:
    """After an exception, JAX's own exit handler would wait for peers that are in a collective."""
    if hasattr(sys, "last_value"):
        leaving.now(1)


def leave() -> None:
    """A group that is still open can abort the process while Python shuts down."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        distributed.destroy_process_group()
