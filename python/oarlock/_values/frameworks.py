"""JAX's and Keras's objects, where their own pickles would not come back as they were. Stored pickles name these functions."""

import importlib
import sys
from collections.abc import Callable
from typing import Any


def reduce(value: Any) -> tuple[Any, ...] | None:
    if (jax := sys.modules.get("jax")) and (array := getattr(jax, "Array", None)):
        if value is array:
            # It is not in the module that it names.
            return getattr, (jax, "Array")
        if type(value).__name__ == "ArrayImpl" and value.dtype.name in (
            "int64",
            "uint64",
            "float64",
            "complex128",
        ):
            return wide_array, value.__reduce__()
    for library in "keras", "tf_keras":
        if (keras := sys.modules.get(library)) and isinstance(value, vars(keras).get("Model", ())):
            return keras_model, (
                keras,
                _custom_objects(value, keras),
                _settings(value, keras),
                *value.__reduce__(),
            )
    return None


def variables() -> dict[str, str]:
    """The caller's settings that ranks need, to see its values as it does."""
    config = getattr(sys.modules.get("jax"), "config", None)
    return {"JAX_ENABLE_X64": "1"} if getattr(config, "jax_enable_x64", False) else {}


def wide_array(load: Callable[..., object], args: tuple[object, ...]) -> object:
    """JAX would cut it to 32 bits, unless the reader has turned that off."""
    with importlib.import_module("jax").enable_x64(True):
        return load(*args)


def _is_custom(kind: Any, keras: Any) -> bool:
    return kind.__module__.partition(".")[0] not in (keras.__name__, "builtins")


def _custom_objects(model: Any, keras: Any) -> dict[str, Any]:
    """Keras saves only their names."""
    layers = list(model._flatten_layers())
    used = [
        *layers,
        *(getattr(each, name, None) for each in layers for name in ("activation", "loss", "optimizer")),
    ]
    kinds = (each if hasattr(each, "__name__") else type(each) for each in used)
    custom: list[Any] = [each for each in dict.fromkeys(kinds) if _is_custom(each, keras)]
    return {name: each for each in custom for name in (each.__name__, keras.utils.get_registered_name(each))}


def _custom_layers(model: Any, keras: Any) -> list[Any]:
    return [each for each in model._flatten_layers() if _is_custom(type(each), keras)]


def _settings(model: Any, keras: Any) -> list[dict[str, object]]:
    """Keras builds a layer anew from its arguments, and would forget a plain attribute that has changed since."""
    return [
        {
            name: value
            for name, value in vars(layer).items()
            if type(value) in (bool, int, float, str) and name[0] != "_" and name not in ("name", "built")
        }
        for layer in _custom_layers(model, keras)
    ]


def keras_model(
    keras: Any,
    custom: dict[str, Any],
    settings: list[dict[str, object]],
    load: Callable[..., object],
    args: tuple[object, ...],
) -> object:
    with keras.utils.custom_object_scope(custom):
        model = load(*args)
    for layer, own in zip(_custom_layers(model, keras), settings, strict=False):
        vars(layer).update(own)
    return model
