"""From Python 3.14 on, annotations are evaluated when they are read, and may name what is not there. Those are read as text."""

import inspect
import sys
from collections.abc import Callable
from typing import Any


def _as_text() -> Any:
    return sys.modules["annotationlib"].Format.STRING


def of(owner: Any) -> dict[str, Any]:
    try:
        return inspect.get_annotations(owner)
    except NameError:
        return inspect.get_annotations(owner, **{"format": _as_text()})


def signature(function: Callable[..., object], follow_wrapped: bool = True) -> inspect.Signature:
    try:
        return inspect.signature(function, follow_wrapped=follow_wrapped)
    except NameError:
        return inspect.signature(function, follow_wrapped=follow_wrapped, **{"annotation_format": _as_text()})
