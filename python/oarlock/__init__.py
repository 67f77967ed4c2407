"""Runs Python training as a gang of processes, and keeps it training through failures."""

# Every rank and every command imports this package, so its names load on first use.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from oarlock import tensorflow as tensorflow
    from oarlock._context import Context, context
    from oarlock._errors import Cancelled, Fatal, IgnoreOutputs, OarlockError, TaskFailed
    from oarlock._files import Dir, File
    from oarlock._gangs import Jax, Resources, TensorFlow, Torch
    from oarlock._image import Image
    from oarlock._job import Job
    from oarlock._metrics import Curve, log
    from oarlock._models.saving import load_model, save_model
    from oarlock._table import Table
    from oarlock._task import Task, Workflow, task, workflow
else:
    _HOMES = {
        "_context": ("Context", "context"),
        "_errors": ("Cancelled", "Fatal", "IgnoreOutputs", "OarlockError", "TaskFailed"),
        "_files": ("Dir", "File"),
        "_image": ("Image",),
        "_job": ("Job",),
        "_gangs": ("Jax", "Resources", "TensorFlow", "Torch"),
        "_metrics": ("Curve", "log"),
        "_models.saving": ("load_model", "save_model"),
        "_table": ("Table",),
        "_task": ("Task", "Workflow", "task", "workflow"),
    }

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(__import__(f"oarlock.{home}", fromlist=names), name)
                return globals()[name]
        if name == "tensorflow":
            return __import__("oarlock.tensorflow", fromlist=["serve"])
        raise AttributeError(f"module 'oarlock' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "Cancelled",
    "Context",
    "Curve",
    "Dir",
    "Fatal",
    "File",
    "IgnoreOutputs",
    "Image",
    "Jax",
    "Job",
    "OarlockError",
    "Resources",
    "Table",
    "Task",
    "TaskFailed",
    "TensorFlow",
    "Torch",
    "Workflow",
    "context",
    "load_model",
    "log",
    "save_model",
    "task",
    "workflow",
]
