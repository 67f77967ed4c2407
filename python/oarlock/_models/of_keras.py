"""Keras 3's models, and those of `tf_keras`."""

import math
from typing import Any

from oarlock._models.about import leaves, specs
from oarlock._values.storage import Json


def plain(model: Any) -> Any:
    if not model.built:
        raise ValueError(f"save_model(): {model.name} has no weights yet; call it on a batch first")
    return model


def weights(model: Any) -> tuple[dict[str, Any], list[str]]:
    """In the order of `get_weights`, which each name begins with, since the rest need not be unique."""
    names = [f"{at:04}/{getattr(each, 'path', each.name)}" for at, each in enumerate(model.weights)]
    learned = [name for name, each in zip(names, model.weights, strict=True) if each.trainable]
    return dict(zip(names, model.get_weights(), strict=True)), learned


def _count(variables: Any) -> int:
    return sum(math.prod(each.shape) for each in {id(each): each for each in variables}.values())


def _known(owner: Any, attribute: str) -> Any:
    """Keras raises where a model or a layer has not been called on symbolic inputs."""
    try:
        return getattr(owner, attribute)
    except (AttributeError, ValueError, RuntimeError):
        return None


def describe(model: Any, example: object = None) -> Json:
    inputs, outputs = _known(model, "inputs"), _known(model, "outputs")
    if example is not None and not inputs:
        inputs, outputs = example, model(example, training=False)
    places = {id(layer): at for at, layer in enumerate(model.layers)}
    edges = {
        (places[id(source)], at)
        for at, layer in enumerate(model.layers)
        for node in getattr(layer, "_inbound_nodes", ())
        for _, tensor in leaves(node.input_tensors)
        if id(source := getattr(tensor, "_keras_history", [None])[0]) in places and source is not layer
    }
    layers = [
        {
            "name": layer.name,
            "type": type(layer).__name__,
            "parameters": _count(layer.weights),
            "outputs": specs(_known(layer, "output")),
        }
        for layer in model.layers
    ]
    return {
        "framework": "keras",
        "type": type(model).__name__,
        "parameters": _count(model.weights),
        "trainable_parameters": _count(model.trainable_weights),
        "signature": {"inputs": specs(inputs, "inputs"), "outputs": specs(outputs)},
        "graph": {"layers": layers, "edges": sorted(edges)},
    }
