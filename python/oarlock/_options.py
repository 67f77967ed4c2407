"""A task's options, checked where they are written."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypedDict

from oarlock import _image, _native
from oarlock._gangs import Duration, Gang, Resources, check_count, seconds
from oarlock._image import Image


class TaskOptions(TypedDict, total=False):
    """The keyword arguments of `task` and `Task.options`."""

    name: str
    gang: Gang | None
    resources: Resources | None
    limits: Resources | None
    image: Image | str | None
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
    gang: Gang | None = None
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    resources: Resources | None = None
    limits: Resources | None = None
    image: Image | str | None = None
    retries: int = 0
    cache: bool = False
    version: str | int | None = None
    timeout: Duration | None = None
    stall_timeout: Duration | None = None
    fork: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise TypeError(f"name must be a string, not {self.name!r}")
        if not isinstance(self.gang, Gang | None):
            raise TypeError(
                f"gang must be a Torch(...), a TensorFlow(...), a Jax(...) or None, not {self.gang!r}"
            )
        kinds = {
            "resources": Resources | None,
            "limits": Resources | None,
            "image": Image | str | None,
            "cache": bool,
            "version": str | int | None,
        }
        for option, kind in kinds.items():
            if not isinstance(getattr(self, option), kind):
                wanted = re.sub(r"oarlock\.\w+\.", "", str(getattr(kind, "__name__", kind)))
                raise TypeError(f"{option} must be {wanted}, not {getattr(self, option)!r}")
        if self.image:
            _image.named[self.image] = None
        check_count("retries", self.retries, 0)
        for option in "timeout", "stall_timeout":
            if seconds(option, getattr(self, option)) == 0:
                raise ValueError(f"{option} must be longer than 0; None is no timeout")
        for name, value in self.env.items():
            # The value may be a secret, so no message repeats it.
            if not isinstance(name, str) or not isinstance(value, str):
                raise TypeError(f"env maps strings to strings, and {name!r} is set to {type(value).__name__}")
            if not name or "=" in name or "\0" in name + value:
                raise ValueError(f"env cannot set {name!r}: no name holds '=', and no name or value a NUL")

    def parts(self) -> dict[str, str]:
        """Those that the cache's key covers. The driver adds the gang's size and its kind of device."""
        parts = {
            f"env {name}": _native.hash_parts([value.encode(errors="replace")])[:32]
            for name, value in self.env.items()
        }
        return parts if self.version is None else parts | {"version": str(self.version)}

    def request(self, in_pods: bool) -> dict[str, object]:
        """What the driver is told."""
        resources = self.resources or Resources()
        return {
            "name": self.name,
            "gang": self.gang and self.gang._request(resources),
            "resources": resources._request(),
            "limits": (self.limits or Resources())._request(),
            "image": _image.request(self.image) if in_pods else None,
            "cache": self.cache,
            "retries": self.retries,
            "timeout": seconds("timeout", self.timeout),
            "stall_timeout": seconds("stall_timeout", self.stall_timeout),
            "fork": bool(self.fork),
        }
