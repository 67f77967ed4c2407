"""What is particular to each framework's models. Neither is imported unless the program has done so."""

import importlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

from oarlock._values.storage import Json


class Kind(Protocol):
    def plain(self, model: Any) -> Any:
        """Without the wrappers of training."""

    def weights(self, model: Any) -> tuple[dict[str, Any], list[str]]:
        """Its arrays by name, and the names of those that training keeps alike on all ranks."""

    def describe(self, model: Any, example: object = None) -> Json:
        """`docs/store.md` has the fields. Without an example, none of the model's code runs."""


def kind_of(value: object) -> Kind | None:
    for library, home in ("keras", "of_keras"), ("tf_keras", "of_keras"), ("torch.nn", "of_torch"):
        base = getattr(sys.modules.get(library), "__dict__", {}).get(
            "Model" if home == "of_keras" else "Module"
        )
        if base and isinstance(value, base):
            return importlib.import_module(f"oarlock._models.{home}")
    return None


def leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """The tensors in nested containers, with their paths."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from leaves(item, f"{name}.{key}".removeprefix("."))
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from leaves(item, f"{name}[{index}]" if len(value) > 1 else name)
    elif hasattr(value, "shape") and hasattr(value, "dtype"):
        yield name, value


def specs(value: object, name: str = "") -> list[Json]:
    return [
        {
            "name": path,
            "dtype": str(getattr(each.dtype, "name", each.dtype)).removeprefix("torch."),
            "shape": [size if size is None else int(size) for size in each.shape],
        }
        for path, each in leaves(value, name)
    ]
