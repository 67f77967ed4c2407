"""What a traced workflow gets in place of results."""

import dis
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    from oarlock._compile.trace import Trace

# Each is "field" with a name, "item" with a key, or "unpack" with a place and the number of places.
Path = tuple[tuple[str, Any], ...]


def _own(placeholder: object) -> "tuple[Trace, int, Path]":
    own: tuple[Trace, int, Path] = object.__getattribute__(placeholder, "_Placeholder__own")
    return own


class Placeholder:
    """The result of call number `call`, or a part of it. It can be taken apart and passed on, and nothing else."""

    __slots__ = ("__own",)

    def __init__(self, trace: "Trace", call: int, path: Path = ()) -> None:
        object.__setattr__(self, "_Placeholder__own", (trace, call, path))

    def __getattr__(self, name: str) -> "Placeholder":
        trace, call, path = _own(self)
        if name.startswith("__") or not trace.is_armed:
            raise AttributeError(name)
        return Placeholder(trace, call, (*path, ("field", name)))

    def __getitem__(self, key: object) -> "Placeholder":
        trace, call, path = _own(self)
        return Placeholder(trace, call, (*path, ("item", key)))

    def __iter__(self) -> Iterator["Placeholder"]:
        (trace, call, path), frame = _own(self), sys._getframe(1)
        step = [each for each in dis.get_instructions(frame.f_code) if each.offset <= frame.f_lasti][-1]
        if step.opname != "UNPACK_SEQUENCE":
            trace.branch()
        count = step.argval
        return iter([Placeholder(trace, call, (*path, ("unpack", (at, count)))) for at in range(count)])

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` asks for it."""
        return _own(self)[0].branch() if _own(self)[0].is_armed else type(self)

    def __reduce_ex__(self, _protocol: object) -> tuple[object, ...]:
        from oarlock._compile import step

        trace, call, path = _own(self)
        trace.note_use(call, path)
        return step.result_of, (call, path)


class PendingJob:
    """What `submit` returns. Only its result can be asked for."""

    def __init__(self, trace: "Trace", call: int) -> None:
        self._trace = trace
        self._call = call

    def result(self) -> Placeholder:
        return self._trace.wait_for([self._call])[0]

    def __getattr__(self, name: str) -> NoReturn:
        if name in ("id", "status", "wait", "logs", "cancel", "delete") and self._trace.is_armed:
            self._trace.branch()
        raise AttributeError(name)

    def __reduce_ex__(self, _protocol: object) -> tuple[object, ...]:
        from oarlock._compile import step

        self._trace.note_use(self._call, ())
        return step.job_of, (self._call,)


def _needs_the_value(name: str) -> Any:
    def method(self: Placeholder, *args: object, **_: object) -> object:
        if _own(self)[0].is_armed or name not in ("__eq__", "__ne__", "__hash__", "__repr__"):
            _own(self)[0].branch()
        return getattr(object, name)(self, *args)

    return method


_BINARY = "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and or xor"
_OTHERS = """bool len contains reversed call str repr format bytes fspath int float complex index round trunc floor
    ceil neg pos abs invert eq ne lt le gt ge hash setattr delattr setitem delitem enter exit copy deepcopy"""
for _name in [*_OTHERS.split(), *(side + name for name in _BINARY.split() for side in ("", "r"))]:
    setattr(Placeholder, f"__{_name}__", _needs_the_value(f"__{_name}__"))


def describe(path: Path) -> str:
    steps = {"field": ".{}", "item": "[{!r}]", "unpack": "[{0[0]}]"}
    return "".join(steps[kind].format(key) for kind, key in path)


def follow(value: Any, path: Path) -> object:
    for kind, key in path:
        if kind == "unpack" and len(value := list(value)) != key[1]:
            raise ValueError(f"the workflow unpacks {key[1]} values from a result that has {len(value)}")
        value = getattr(value, key) if kind == "field" else value[key[0] if kind == "unpack" else key]
    return value
