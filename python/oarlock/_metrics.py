"""`log`, and the curves that it makes."""

import atexit
import functools
import operator
import os
import queue
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, SupportsFloat, SupportsIndex

from oarlock import _native
from oarlock._rank import desk


class Curve(NamedTuple):
    """One rank's values of one metric, in order of step. `times` are seconds since the Unix epoch."""

    steps: list[int]
    values: list[float]
    times: list[float]
    rank: int


def log(step: SupportsIndex | None = None, **numbers: SupportsFloat) -> None:
    """Records metrics: numbers, or tensors and arrays of one element. It waits neither for the store nor for a GPU.

    `step` is by default the `Checkpointer`'s count of steps. Without one, each name counts its own calls.
    """
    _open()
    if step is not None and (type(step) is not int or not 0 <= step < 2**53):
        step = _checked(step)
    ready = []
    for name, number in numbers.items():
        value = number if type(number) is float else _read(name, number)
        if type(value) is float:
            ready.append((name, _native.log_step(name, step), value))
        else:
            _late_numbers().put((name, _native.log_step(name, step), value))
    if ready:
        _native.log_numbers(ready)


def _checked(step: Any) -> int:
    try:
        whole = operator.index(step)
    except TypeError:
        hint = "; give metrics by name, as in log(**metrics)" if isinstance(step, dict | str) else ""
        raise TypeError(f"log(): step must be a whole number, not a {type(step).__name__}{hint}") from None
    if not 0 <= whole < 2**53:
        raise ValueError(f"log(): step must be from 0 and below 2**53, not {whole}")
    return whole


@functools.cache
def _open() -> None:
    place = desk.place()
    if inbox := place["engine"].get("inbox"):
        _native.open_log(inbox, place["attempt"], place["rank"])
    else:
        print("oarlock: log() records nothing outside a task or `oarlock launch`", file=sys.stderr)


def _read(name: str, number: Any) -> Any:
    """Its value, or a function that waits for that, where a device may still be computing it."""
    if type(number) is int:
        return float(number)
    if (torch := sys.modules.get("torch")) and isinstance(number, torch.Tensor):
        if number.numel() == 1 and not number.is_complex() and not number.is_meta:
            return float(number.item()) if number.is_cpu else _copy_from_device(torch, number.detach())
    elif all(size == 1 for size in getattr(number, "shape", ())) and hasattr(number, "__float__"):
        if "complex" in str(getattr(number, "dtype", "")):
            raise TypeError(f"log(): {name} must be a real number")
        if hasattr(number, "is_ready") and not number.is_ready():
            return number.item
        if "GPU" in str(getattr(number, "device", "")):
            # TensorFlow's. A variable's present value is wanted.
            return (number + 0).__float__
        return float(number.item() if hasattr(number, "item") else number)
    shape = f" of shape {tuple(number.shape)}" if hasattr(number, "shape") else ""
    raise TypeError(f"log(): {name} must be one real number, not a {type(number).__name__}{shape}")


def _copy_from_device(torch: Any, tensor: Any) -> Callable[[], float]:
    """The copy takes its turn in the stream, so a later change to the tensor does not show."""
    if not tensor.is_cuda or type(tensor) is not torch.Tensor:
        return tensor.clone().item  # type: ignore[no-any-return]
    copy, copied = tensor.to("cpu", non_blocking=True), torch.cuda.Event(blocking=True)
    copied.record(torch.cuda.current_stream(tensor.device))

    def wait() -> float:
        copied.synchronize()
        return float(copy.item())

    return wait


@functools.cache
def _late_numbers() -> "queue.SimpleQueue[tuple[str, int, Any] | None]":
    """A thread waits for these, in order."""
    waiting: queue.SimpleQueue[tuple[str, int, Any] | None] = queue.SimpleQueue()

    def serve() -> None:
        for name, step, wait in iter(waiting.get, None):
            try:
                _native.log_numbers([(name, step, float(wait()))])
            except Exception as error:
                print(f"oarlock: {name} of step {step} could not be read: {error}", file=sys.stderr)

    def finish() -> None:
        from oarlock._rank import report, watcher

        waiting.put(None)
        # After a failure the device may never finish, and the next attempt is waiting.
        thread.join(0.05 if watcher.is_stopping or report.has_reported else None)

    thread = threading.Thread(target=serve, name="oarlock-log", daemon=True)
    thread.start()
    atexit.register(finish)
    return waiting


os.register_at_fork(after_in_child=_late_numbers.cache_clear)
