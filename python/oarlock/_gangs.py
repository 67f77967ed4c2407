"""The processes that a task runs on, and what each node needs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Literal

from oarlock import _native

Duration = float | timedelta | str


def check_count(name: str, value: object, least: int) -> None:
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if not least <= value < 2**31:
        raise ValueError(f"{name} must be from {least} to {2**31 - 1}, not {value}")


def _parsed(name: str, value: object, parse: Callable[[str], float]) -> float | None:
    try:
        return None if value is None else parse(str(value))
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def seconds(name: str, value: Duration | None) -> float | None:
    value = value.total_seconds() if isinstance(value, timedelta) else value
    return _parsed(name, value, _native.parse_duration)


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
        amounts = {
            name: _parsed(name, getattr(self, name), _native.parse_amount)
            for name in ("cpu", "memory", "gpu", "disk")
        }
        if (gpus := amounts["gpu"]) is not None:
            check_count("gpu", int(gpus) if gpus.is_integer() else gpus, 0)
            amounts["gpu"] = int(gpus)
        return amounts

    def _request(self) -> dict[str, object]:
        return {**self.amounts(), "gpu_type": self.gpu_type}


@dataclass(frozen=True)
class Torch:
    """A gang whose ranks get torchrun's variables, so `init_process_group()` works as it is.

    `procs_per_node="auto"` is one rank for each GPU, or one. `nodes=(2, 4)` is elastic: the gang goes on
    smaller when it loses a node, and grows again.
    """

    nodes: int | tuple[int, int] = 1
    procs_per_node: int | Literal["auto"] = "auto"

    def __post_init__(self) -> None:
        check_count("nodes", self.min_nodes, 1)
        check_count("the largest number of nodes", self.max_nodes, self.min_nodes)
        if self.procs_per_node != "auto":
            check_count("procs_per_node", self.procs_per_node, 1)

    @property
    def min_nodes(self) -> int:
        return self.nodes[0] if isinstance(self.nodes, tuple) else self.nodes

    @property
    def max_nodes(self) -> int:
        match self.nodes:
            case (_, most):
                return most
        return self.nodes

    def _request(self, _resources: Resources) -> dict[str, object]:
        procs = None if self.procs_per_node == "auto" else self.procs_per_node
        return {
            "framework": "torch",
            "min_nodes": self.min_nodes,
            "nodes": self.max_nodes,
            "procs_per_node": procs,
        }


@dataclass(frozen=True)
class TensorFlow:
    """A gang whose ranks get `TF_CONFIG`. The chief is rank 0, and the workers, `ps` and evaluator follow.

    The job ends when the chief and the workers do. The evaluator then has `evaluator_timeout` to finish.
    `resources` maps a role to its own, in place of the task's.
    """

    workers: int = 1
    chief: int = 0
    ps: int = 0
    evaluator: int = 0
    resources: Mapping[str, Resources] | None = None
    evaluator_timeout: Duration = "5m"

    def __post_init__(self) -> None:
        for name in "workers", "chief", "ps", "evaluator":
            check_count(name, getattr(self, name), 0)
        if max(self.chief, self.evaluator) > 1 or not self.chief + self.workers:
            raise ValueError(
                "a TensorFlow gang needs a chief or a worker, and has one chief and one evaluator at most"
            )
        if not isinstance(self.resources, Mapping | None):
            raise TypeError(
                f'resources maps roles to their own, as in {{"ps": Resources(...)}}; got {self.resources!r}'
            )
        for role, own in (self.resources or {}).items():
            if role not in (*self._counts(), "workers") or not isinstance(own, Resources):
                raise ValueError(
                    f"resources maps any of {', '.join(self._counts())} to a Resources; got {role!r}: {own!r}"
                )
        seconds("evaluator_timeout", self.evaluator_timeout)

    def _counts(self) -> dict[str, int]:
        return {"chief": self.chief, "worker": self.workers, "ps": self.ps, "evaluator": self.evaluator}

    def _request(self, resources: Resources) -> dict[str, object]:
        own = {role.replace("workers", "worker"): each for role, each in (self.resources or {}).items()}
        roles = [
            {"name": role, "count": count, "resources": own.get(role, resources)._request()}
            for role, count in self._counts().items()
            if count
        ]
        size = dict.fromkeys(("min_nodes", "nodes"), min(sum(self._counts().values()), 2**31))
        timeout = seconds("evaluator_timeout", self.evaluator_timeout)
        return {
            "framework": "tensorflow",
            "roles": roles,
            "evaluator_timeout": timeout,
            "procs_per_node": 1,
            **size,
        }


@dataclass(frozen=True)
class Jax:
    """A gang in whose ranks `jax.distributed` is initialised before the function runs."""

    nodes: int = 1
    procs_per_node: int = 1

    def __post_init__(self) -> None:
        check_count("nodes", self.nodes, 1)
        check_count("procs_per_node", self.procs_per_node, 1)

    def _request(self, _resources: Resources) -> dict[str, object]:
        return {
            "framework": "jax",
            "min_nodes": self.nodes,
            "nodes": self.nodes,
            "procs_per_node": self.procs_per_node,
        }


Gang = Torch | TensorFlow | Jax
