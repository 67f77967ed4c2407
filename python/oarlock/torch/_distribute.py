"""A ready-made gang task for a model, a loader and a function that trains for one epoch."""

import contextlib
from collections.abc import Callable
from typing import Any, Unpack

import torch
from torch import nn
from torch.utils import data

from oarlock._gangs import Torch
from oarlock._job import Job
from oarlock._models import of_torch
from oarlock._options import TaskOptions
from oarlock._task import task
from oarlock.torch import _group
from oarlock.torch._loader import Loader
from oarlock.torch._prepare import prepare, unwrap

_KEPT = "num_workers", "timeout", "worker_init_fn", "persistent_workers", "prefetch_factor"


def _described(loader: Any, name: str) -> dict[str, Any]:
    """The arguments of a `Loader` that gives each rank batches like this one's."""
    if isinstance(loader, Loader):
        return loader._arguments
    if not isinstance(loader, data.DataLoader):
        raise TypeError(f"{name} must be a DataLoader or a Loader, not a {type(loader).__name__}")
    dataset: Any = loader.dataset
    sampler = loader.sampler
    arguments = {key: getattr(loader, key) for key in (*_KEPT, "batch_size", "drop_last")}
    if loader.collate_fn is not data.default_collate:
        arguments["collate_fn"] = loader.collate_fn
    if loader.batch_size is None:
        raise ValueError(f"{name} needs a batch_size, since its batches are made anew for each rank")
    if isinstance(dataset, data.IterableDataset):
        return {"dataset": dataset, **arguments}
    is_plain_shuffle = (
        type(sampler) is data.RandomSampler and not sampler.replacement and len(sampler) == len(dataset)
    )
    if type(sampler) is data.SubsetRandomSampler:
        dataset = data.Subset(dataset, sampler.indices)
    elif not is_plain_shuffle and type(sampler) is not data.SequentialSampler:
        raise ValueError(
            f"{name} has a {type(sampler).__name__}, which cannot be divided among ranks; use shuffle=True or a Subset"
        )
    return {"dataset": dataset, "shuffle": type(sampler) is not data.SequentialSampler, **arguments}


class _FirstCall:
    def __init__(self, model: nn.Module) -> None:
        self.arguments: tuple[tuple[Any, ...], dict[str, Any]] | None = None
        self.hook = model.register_forward_pre_hook(self._note, with_kwargs=True)

    def _note(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.arguments = args, kwargs
        self.hook.remove()


def _train(
    model: nn.Module,
    loader: dict[str, Any],
    criterion: Any,
    optimizer: torch.optim.Optimizer,
    train_step: Callable[..., object],
    eval_loader: dict[str, Any] | None,
    eval_step: Callable[..., Any] | None,
    epochs: int,
    args: Any,
    strategy: str,
) -> nn.Module:
    model, optimizer = prepare(model, optimizer, strategy=strategy)
    device = _group.device()
    criterion = criterion.to(device) if isinstance(criterion, nn.Module) else criterion
    first_call = _FirstCall(model)
    training, evaluation = Loader(**loader), eval_loader and Loader(**eval_loader)
    for epoch in training.epochs(epochs):
        model.train()
        train_step(model, training, criterion, optimizer, device, args)
        if eval_step:
            model.eval()
            with torch.no_grad():
                loss = eval_step(model, evaluation, criterion, device, args)
            if loss is not None:
                print(f"epoch {epoch}: mean evaluation loss {_group.all_reduce(float(loss), 'mean'):.6g}")
    first_call.hook.remove()
    trained = unwrap(model)
    if first_call.arguments:
        # For the result's signature and graph, over which no training is lost.
        with contextlib.suppress(Exception):
            of_torch.trace(trained, *first_call.arguments)
    return trained


def distribute(
    model: nn.Module,
    loader: Any,
    criterion: Any,
    optimizer: torch.optim.Optimizer,
    train_step: Callable[..., object],
    *,
    eval_loader: Any = None,
    eval_step: Callable[..., Any] | None = None,
    epochs: int = 1,
    args: Any = None,
    strategy: str = "ddp",
    **options: Unpack[TaskOptions],
) -> Job[nn.Module]:
    """Submits a gang that trains the model, and returns its job. The result is the trained model.

    In each epoch it calls `train_step(model, loader, criterion, optimizer, device, args)`, and then
    `eval_step(model, eval_loader, criterion, device, args)`, which returns a loss. The options are a task's.
    """
    if (eval_loader is None) != (eval_step is None):
        raise TypeError("eval_loader and eval_step go together")
    loaders = (
        _described(loader, "loader"),
        None if eval_loader is None else _described(eval_loader, "eval_loader"),
    )
    gang = task(_train, name="distribute", gang=Torch()).options(**options)
    return gang.submit(
        model, loaders[0], criterion, optimizer, train_step, loaders[1], eval_step, epochs, args, strategy
    )
