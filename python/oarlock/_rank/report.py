"""Tells the agent of an uncaught exception the moment it is known, with no help from the program."""

import faulthandler
import os
import sys
import threading
import traceback
from collections.abc import Iterator
from types import TracebackType

from oarlock._rank.channel import Channel

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LONGEST = 100_000
has_reported = False


def install(channel: Channel) -> None:
    print_exception = sys.excepthook

    def report() -> None:
        global has_reported
        error, trace = getattr(sys, "last_value", None), getattr(sys, "last_traceback", None)
        # Consoles and pytest set `last_value` too, for exceptions that did not reach the top.
        if isinstance(error, BaseException) and not has_reported and not (trace and trace.tb_frame.f_back):
            has_reported = True
            channel.send("raised", **_describe(error))

    def excepthook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        # Printed first: once the agent knows, it may stop this process.
        try:
            print_exception(kind, error.with_traceback(_users_part(error, trace)), error.__traceback__)
        finally:
            report()

    if sys.excepthook is sys.__excepthook__:
        sys.__excepthook__ = excepthook
    sys.excepthook = excepthook
    # For a program with a hook of its own. This runs before threads are joined, which may take for ever.
    threading._register_atexit(report)  # type: ignore[attr-defined]


def dump_stack_on_crash() -> None:
    # On a descriptor of its own, in case the program redirects standard error.
    faulthandler.enable(os.dup(2))


def _is_fatal(error: BaseException) -> bool:
    errors = sys.modules.get("oarlock._errors")
    return errors is not None and isinstance(error, errors.Fatal)


def _users_part(error: BaseException, trace: TracebackType | None) -> TracebackType | None:
    """Without the frames through which a task was called."""
    rest = trace
    while rest and rest.tb_frame.f_code.co_filename.startswith((_PACKAGE, "<string>")):
        rest = rest.tb_next
    return rest or (None if _is_fatal(error) else trace)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _describe(error: BaseException) -> dict[str, object]:
    *_, first = _chain(error)
    text = "".join(traceback.format_exception(type(error), error, _users_part(error, error.__traceback__)))
    return {
        "name": type(error).__name__,
        "traceback": text if len(text) <= 2 * _LONGEST else text[:_LONGEST] + text[-_LONGEST:],
        "first_error": "".join(traceback.format_exception_only(first))[:_LONGEST],
        "fatal": _is_fatal(error),
    }
