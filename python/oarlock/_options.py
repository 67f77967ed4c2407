"""A task's options, checked where they are written."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Literal, TypedDict

from oarlock import _native

Duration = float | timedelta | str


def _check_count(name: str, value: object, least: int) -> None:
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if not least <= value < 2**31:
        raise ValueError(f"{name} must be from {least} to {2**31 - 1}, not {value}")


@dataclass(frozen=True)
class Torch:
    """A gang whose ranks get torchrun's variables, so `init_process_group()` works as it is.

    `procs_per_node="auto"` is one rank for each GPU, or one. `nodes=(2, 4)` is elastic: the gang goes on
    smaller when it loses a node, and grows again.
    """

    nodes: int | tuple[int, int] = 1
    procs_per_node: int | Literal["auto"] = "auto"

    def __post_init__(self) -> None:
        _check_count("nodes", self.min_nodes, 1)
        _check_count("the largest number of nodes", self.max_nodes, self.min_nodes)
        if self.procs_per_node != "auto":
            _check_count("procs_per_node", self.procs_per_node, 1)

    @property
    def min_nodes(self) -> int:
        return self.nodes[0] if isinstance(self.nodes, tuple) else self.nodes

    @property
    def max_nodes(self) -> int:
        match self.nodes:
            case (_, most):
                return most
        return self.nodes


def _amount(name: str, value: object) -> float | None:
    try:
        return None if value is None else _native.parse_amount(str(value))
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


@dataclass(frozen=True)
class Resources:
    """What each node of a job needs. Amounts are numbers, or text such as "500m" and "8Gi"."""

    cpu: float | str | None = None
    memory: int | str | None = None
    gpu: int | str | None = None
    gpu_type: str | None = None
    disk: int | str | None = None

    def __post_init__(self) -> None:
        amounts = self.amounts()
        if not isinstance(self.gpu_type, str | None):
            raise TypeError(f"gpu_type must be a string, not {self.gpu_type!r}")
        for name in "memory", "disk":
            if 0 < (amounts[name] or 0) < 2**20:
                raise ValueError(
                    f'{name}={getattr(self, name)!r} is less than 1 MiB; write it as "8Gi" or "500Mi"'
                )

    def amounts(self) -> dict[str, float | None]:
        amounts = {name: _amount(name, getattr(self, name)) for name in ("cpu", "memory", "gpu", "disk")}
        if (gpus := amounts["gpu"]) is not None:
            _check_count("gpu", int(gpus) if gpus.is_integer() else gpus, 0)
            amounts["gpu"] = int(gpus)
        return amounts


class TaskOptions(TypedDict, total=False):
    """The keyword arguments of `task` and `Task.options`."""

    name: str
    gang: Torch | None
    resources: Resources | None
    limits: Resources | None
    env: Mapping[str, str]
    retries: int
    cache: bool
    version: str | int | None
    timeout: Duration | None
    stall_timeout: Duration | None
    fork: bool


@dataclass(frozen=True)
class Options:
    name: str
    gang: Torch | None = None
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    resources: Resources | None = None
    limits: Resources | None = None
    retries: int = 0
    cache: bool = False
    version: str | int | None = None
    timeout: Duration | None = None
    stall_timeout: Duration | None = None
    fork: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise TypeError(f"name must be a string, not {self.name!r}")
        if not isinstance(self.gang, Torch | None):
            raise TypeError(f"gang must be a Torch(...) or None, not {self.gang!r}")
        kinds = {
            "resources": Resources | None,
            "limits": Resources | None,
            "cache": bool,
            "version": str | int | None,
        }
        for option, kind in kinds.items():
            if not isinstance(getattr(self, option), kind):
                wanted = str(getattr(kind, "__name__", kind)).replace(f"{__name__}.", "")
                raise TypeError(f"{option} must be {wanted}, not {getattr(self, option)!r}")
        _check_count("retries", self.retries, 0)
        for option in "timeout", "stall_timeout":
            if self._seconds(option) == 0:
                raise ValueError(f"{option} must be longer than 0; None is no timeout")
        for name, value in self.env.items():
            # The value may be a secret, so no message repeats it.
            if not isinstance(name, str) or not isinstance(value, str):
                raise TypeError(f"env maps strings to strings, and {name!r} is set to {type(value).__name__}")
            if not name or "=" in name or "\0" in name + value:
                raise ValueError(f"env cannot set {name!r}: no name holds '=', and no name or value a NUL")

    def _seconds(self, option: str) -> float | None:
        timeout = getattr(self, option)
        timeout = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        try:
            return None if timeout is None else _native.parse_duration(str(timeout))
        except ValueError as error:
            raise ValueError(f"{option}: {error}") from None

    def parts(self) -> dict[str, str]:
        """Those that the cache's key covers. The driver adds the gang's size and its kind of device."""
        parts = {
            f"env {name}": _native.hash_parts([value.encode(errors="replace")])[:32]
            for name, value in self.env.items()
        }
        return parts if self.version is None else parts | {"version": str(self.version)}

    def request(self) -> dict[str, object]:
        """What the driver is told."""
        gang = self.gang and {
            "min_nodes": self.gang.min_nodes,
            "nodes": self.gang.max_nodes,
            "procs_per_node": None if self.gang.procs_per_node == "auto" else self.gang.procs_per_node,
        }
        return {
            "name": self.name,
            "gang": gang,
            "resources": self.resources.amounts() if self.resources else {},
            "cache": self.cache,
            "retries": self.retries,
            "timeout": self._seconds("timeout"),
            "stall_timeout": self._seconds("stall_timeout"),
            "fork": bool(self.fork),
        }
