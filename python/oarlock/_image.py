"""The container image that a task runs in on Kubernetes."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field

from oarlock import _native
from oarlock._engine import PYTHON_VERSION


@dataclass(frozen=True)
class Image:
    """An image that is built when a job first needs it, with Oarlock in it. Elsewhere than on Kubernetes it is not used.

    Args:
        packages: Requirements as for pip. An item may also be an option, such as "-r requirements.txt".
        apt: Debian's packages, which need buildah, podman or docker.
        python: Such as "3.12". It must be the caller's, which is the default.
        cuda: Such as "12.8", for NVIDIA's base with that runtime. PyTorch's wheels bring their own.
        base: The image to build on. Without `cuda` it must have that Python. By default it is `python:X.Y-slim`.
        env: Variables that become a part of the image, so not secrets.
        registry: Where it is pushed, in place of the profile's.
    """

    packages: Sequence[str] = ()
    apt: Sequence[str] = ()
    python: str | None = None
    cuda: str | None = None
    base: str | None = None
    env: Mapping[str, str] = field(default_factory=dict, hash=False)
    registry: str | None = None

    def __post_init__(self) -> None:
        for name in "packages", "apt":
            items = getattr(self, name)
            if not isinstance(items, list | tuple) or not all(isinstance(item, str) for item in items):
                raise TypeError(f"{name} must be a list of strings, not {items!r}")
            object.__setattr__(self, name, tuple(items))
        for name in "python", "cuda", "base", "registry":
            if not isinstance(value := getattr(self, name), str | None):
                raise TypeError(f"{name} must be a string, not {value!r}")
            if name in ("python", "cuda") and not re.fullmatch(r"\d+(\.\d+){0,2}", value or "0"):
                raise ValueError(f'{name} must be a version such as "3.12" or "12.8", not {value!r}')
        if not isinstance(self.env, Mapping) or not all(
            isinstance(text, str) for pair in self.env.items() for text in pair
        ):
            raise TypeError("env maps strings to strings")
        object.__setattr__(self, "env", dict(self.env))

    @property
    def _id(self) -> str:
        content = asdict(self) | {"python": PYTHON_VERSION, "registry": None}
        return _native.hash_parts([json.dumps(content, sort_keys=True).encode()])[:32]

    def is_current(self) -> bool:
        """Whether this process runs in this image, as for an import that only the image has."""
        return os.environ.get("OARLOCK_IMAGE") == self._id

    def _request(self) -> dict[str, object]:
        if (self.python or PYTHON_VERSION).split(".")[:2] != PYTHON_VERSION.split("."):
            raise ValueError(
                f"an Image has python={self.python!r}, and code can only travel from this {PYTHON_VERSION} to another"
            )
        return asdict(self) | {"id": self._id, "python": PYTHON_VERSION}


def request(image: Image | str | None) -> object:
    return image._request() if isinstance(image, Image) else image


# All that tasks of this process have named, in order.
named: dict[Image | str, None] = {}
