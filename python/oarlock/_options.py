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

    `procs_per_node="auto"` is one rank for each GPU, or one. `nodes=(2, 4)` is a range of sizes, of
    which one machine takes the largest.
    """

    nodes: int | tuple[int, int] = 1
    procs_per_node: int | Literal["auto"] = "auto"

    def __post_init__(self) -> None:
        least = self.nodes[0] if isinstance(self.nodes, tuple) else self.nodes
        _check_count("nodes", least, 1)
        _check_count("the largest number of nodes", self.max_nodes, least)
        if self.procs_per_node != "auto":
            _check_count("procs_per_node", self.procs_per_node, 1)

    @property
    def max_nodes(self) -> int:
        match self.nodes:
            case (_, most):
                return most
        return self.nodes


class TaskOptions(TypedDict, total=False):
    """The keyword arguments of `task` and `Task.options`."""

    name: str
    gang: Torch | None
    env: Mapping[str, str]
    retries: int
    timeout: Duration | None
    fork: bool


@dataclass(frozen=True)
class Options:
    name: str
    gang: Torch | None = None
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    retries: int = 0
    timeout: Duration | None = None
    fork: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise TypeError(f"name must be a string, not {self.name!r}")
        if not isinstance(self.gang, Torch | None):
            raise TypeError(f"gang must be a Torch(...) or None, not {self.gang!r}")
        _check_count("retries", self.retries, 0)
        if self._timeout_seconds() == 0:
            raise ValueError("timeout must be longer than 0; None is no timeout")
        for name, value in self.env.items():
            # The value may be a secret, so no message repeats it.
            if not isinstance(name, str) or not isinstance(value, str):
                raise TypeError(f"env maps strings to strings, and {name!r} is set to {type(value).__name__}")
            if not name or "=" in name or "\0" in name + value:
                raise ValueError(f"env cannot set {name!r}: no name holds '=', and no name or value a NUL")

    def _timeout_seconds(self) -> float | None:
        timeout = self.timeout.total_seconds() if isinstance(self.timeout, timedelta) else self.timeout
        try:
            return None if timeout is None else _native.parse_duration(str(timeout))
        except ValueError as error:
            raise ValueError(f"timeout: {error}") from None

    def request(self) -> dict[str, object]:
        """What the driver is told."""
        gang = self.gang and {
            "nodes": self.gang.max_nodes,
            "procs_per_node": None if self.gang.procs_per_node == "auto" else self.gang.procs_per_node,
        }
        return {
            "name": self.name,
            "gang": gang,
            "env": dict(self.env),
            "retries": self.retries,
            "timeout": self._timeout_seconds(),
            "fork": bool(self.fork),
        }
