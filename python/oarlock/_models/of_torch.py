"""PyTorch's modules."""

import contextlib
import inspect
import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree
from torch.utils.weak import WeakIdKeyDictionary

from oarlock import _annotations
from oarlock._models.about import leaves, specs
from oarlock._values.storage import Json

# Each model's outline, with the signature and graph that an example has shown, for when a task returns it.
_traced: Any = WeakIdKeyDictionary()


def plain(model: Any) -> nn.Module:
    if preparing := sys.modules.get("oarlock.torch._prepare"):
        model = preparing.unwrap(model)
    wrappers = nn.DataParallel, nn.parallel.DistributedDataParallel
    while isinstance(model, wrappers) or hasattr(model, "_orig_mod"):
        model = model.module if isinstance(model, wrappers) else model._orig_mod
    return model  # type: ignore[no-any-return]


def weights(model: nn.Module) -> tuple[dict[str, Any], list[str]]:
    tensors = {name: each for name, each in model.state_dict().items() if isinstance(each, torch.Tensor)}
    for name, each in tensors.items():
        if nn.parameter.is_lazy(each) or each.is_meta or each.is_quantized or hasattr(each, "placements"):
            raise ValueError(
                f"save_model(): {name} is sharded, quantized or not yet made; save whole, plain weights"
            )
    named = {name: each.to_dense() for name, each in tensors.items()}
    return named, [name for name, _ in model.named_parameters() if name in named]


def _count(parameters: Iterable[nn.Parameter]) -> int:
    return sum(each.numel() for each in parameters if not nn.parameter.is_lazy(each))


def _layers(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Attention uses its child's weights without calling it."""
    if isinstance(module, nn.MultiheadAttention) or not any(True for _ in module.children()):
        yield name or type(module).__name__, module
    else:
        for key, child in module.named_children():
            yield from _layers(child, f"{name}.{key}".removeprefix("."))


def _layer(name: str, module: nn.Module) -> Json:
    return {
        "name": name,
        "type": type(module).__name__,
        "parameters": _count(module.parameters()),
        "outputs": [],
    }


class _Flow(torch.overrides.TorchFunctionMode):
    """Follows tensors from layer to layer, through whatever `forward` does between them."""

    def __init__(self) -> None:
        super().__init__()
        self.layers: list[Json] = []
        self.edges: set[tuple[int, int]] = set()
        self._makers: Any = WeakIdKeyDictionary()
        self._open: list[set[int]] = []

    def _sources(self, value: object) -> set[int]:
        return {maker for _, tensor in leaves(value) for maker in self._makers.get(tensor, ())}

    def _add(self, layer: Json, sources: set[int], output: object) -> None:
        self.edges |= {(source, len(self.layers)) for source in sources}
        self._makers.update((tensor, {len(self.layers)}) for _, tensor in leaves(output))
        self.layers.append(layer | {"outputs": specs(output)})

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "").strip("_")
        changed = args[0] if name == "setitem" else output
        if not self._open and any(leaves(changed)) and (sources := self._sources((args, kwargs))):
            if len(sources) > 1:
                self._add({"name": name, "type": "function", "parameters": 0}, sources, changed)
            else:
                self._makers.update((tensor, sources) for _, tensor in leaves(changed))
        return output

    def begin(self, name: str, value: object) -> None:
        for path, tensor in leaves(value, name):
            self._add({"name": path, "type": "input", "parameters": 0}, set(), tensor)

    def watch(self, name: str, module: nn.Module, hooks: contextlib.ExitStack) -> None:
        def enter(_: nn.Module, args: object, kwargs: object) -> None:
            self._open.append(self._sources((args, kwargs)))

        def leave(_: nn.Module, _args: object, output: object) -> None:
            self._add(_layer(name, module), self._open[-1], output)
            self._open.pop()

        hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
        hooks.enter_context(module.register_forward_hook(leave))


def _parameters_of_forward(model: nn.Module) -> list[inspect.Parameter]:
    with contextlib.suppress(TypeError, ValueError):
        return [
            each
            for each in _annotations.signature(model.forward).parameters.values()
            if each.kind <= each.POSITIONAL_OR_KEYWORD
        ]
    return []


def trace(model: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Json:
    """Runs the model for evaluation, and leaves its attributes, its buffers and the random generators as they were."""
    device = next(itertools.chain(model.parameters(), model.buffers()), torch.empty(0)).device
    args, kwargs = _pytree.tree_map_only(
        torch.Tensor, lambda each: each.detach().to(device, copy=True), (args, dict(kwargs))
    )
    names = itertools.chain(
        (each.name for each in _parameters_of_forward(model)), map("args[{}]".format, itertools.count())
    )
    named, flow = dict(zip(names, args, strict=False)) | dict(kwargs), _Flow()
    with contextlib.ExitStack() as undo, torch.no_grad():
        undo.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        for module in model.modules():
            # A lazy module keeps the sizes that it learns.
            is_lazy = isinstance(module, nn.modules.lazy.LazyModuleMixin)
            undo.callback(vars(module).update, {} if is_lazy else dict(vars(module)))
            undo.callback(setattr, module, "training", module.training)
            module.training = False
            for key, buffer in module.named_buffers(recurse=False):
                undo.callback(setattr, module, key, buffer)
                setattr(module, key, buffer if nn.parameter.is_lazy(buffer) else buffer.clone())
        for name, module in {id(module): (name, module) for name, module in _layers(model)}.values():
            if not isinstance(module, torch.jit.ScriptModule):
                flow.watch(name, module, undo)
        flow.begin("", named)
        inputs = specs(named)
        with flow:
            output = model(*args, **kwargs)
    graph = {"layers": flow.layers, "edges": sorted(flow.edges)}
    found = {"signature": {"inputs": inputs, "outputs": specs(output)}, "graph": graph}
    _traced[model] = _outline(model), found
    return found


def _outline(model: nn.Module) -> Json:
    """All that is known without running it. Only a `Sequential` says what follows what."""
    layers = list(_layers(model))
    is_chain = all(
        type(each) is nn.Sequential for each in model.modules() if any(True for _ in each.children())
    )
    inputs = [{"name": each.name} for each in _parameters_of_forward(model) if each.default is each.empty]
    return {
        "signature": {"inputs": inputs, "outputs": []},
        "graph": {
            "layers": list(itertools.starmap(_layer, layers)),
            "edges": list(itertools.pairwise(range(len(layers)))) if is_chain else [],
        },
    }


def describe(model: nn.Module, example: Any = None) -> Json:
    shape = _outline(model)
    if example is not None:
        is_named = isinstance(example, Mapping) and not [
            each for each in shape["signature"]["inputs"] if each["name"] not in example
        ]
        args = () if is_named else example if isinstance(example, tuple) else (example,)
        try:
            shape = trace(model, args, example if is_named else {})
        except Exception as error:
            raise ValueError(f"save_model(): the model fails on example_input: {error}") from error
    elif (known := _traced.get(model)) and known[0] == shape:
        shape = known[1]
    return {
        "framework": "torch",
        "type": type(model).__name__,
        "parameters": _count(model.parameters()),
        "trainable_parameters": _count(each for each in model.parameters() if each.requires_grad),
        **shape,
    }
