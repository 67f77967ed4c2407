"""Named, versioned models. The store's `models.rs` numbers and finds them."""

import functools
import json
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from oarlock import _client, _inputs, _native, _scope
from oarlock._errors import OarlockError
from oarlock._models import about, lineage
from oarlock._rank import desk
from oarlock._values import arrays, decode
from oarlock._values.contents import Contents
from oarlock._values.digest import digest_of
from oarlock._values.storage import Json, Storage

_LARGEST_METADATA = 1 << 20
# How often this process has saved each name, which the ranks of a gang count alike.
_saves: Counter[str] = Counter()


@functools.cache
def _driver_of_script(store: str) -> _client.Driver:
    return _client.Driver(store=store)


def _storage() -> Storage:
    place = desk.place()
    if not _scope.of_rank and not _scope.current() and place["engine"].get("store"):
        return Storage(_driver_of_script(place["engine"]["store"]), place["job_id"])
    return _scope.any_storage()


def _note(kind: str, name: str, stamp: str) -> None:
    if _scope.of_rank:
        _scope.of_rank.note({kind: {name: stamp}})


def _as_plain(value: Any) -> object:
    """For NumPy's and PyTorch's numbers, and paths."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise TypeError(f"it holds a {type(value).__name__}")


def _checked_metadata(metadata: Mapping[str, object] | None) -> Any:
    try:
        text = json.dumps(dict(metadata or {}), default=_as_plain)
    except (TypeError, ValueError) as error:
        raise TypeError(f"save_model(): metadata must be a dict that JSON can hold: {error}") from None
    if len(text) > _LARGEST_METADATA:
        raise ValueError(f"save_model(): metadata may take {_LARGEST_METADATA >> 20} MiB as JSON")
    return json.loads(text, parse_constant=str)


def save_model(
    model: object,
    name: str,
    example_input: object = None,
    tags: Iterable[str] = (),
    metadata: Mapping[str, object] | None = None,
) -> str:
    """Saves a PyTorch or Keras model as the next version of `name`, and returns that as "name:3".

    `example_input` is a batch, or a tuple or dict of the model's arguments. The model is run on it once, for its
    signature and the edges of its graph. The ranks of a gang that all save the same model make one version.
    """
    if not isinstance(name, str) or not (kind := about.kind_of(model)):
        given = f"{type(model).__name__} and a {type(name).__name__}"
        raise TypeError(f"save_model() takes a PyTorch or Keras model and a name, not a {given}")
    tags, metadata = [tags] if isinstance(tags, str) else list(tags), _checked_metadata(metadata)
    _native.check_model_labels(name, tags)
    model = kind.plain(model)
    description, storage = kind.describe(model, example_input), _storage()
    contents = Contents(storage)
    weights, learned = kind.weights(model)
    named = {key: contents.of_array(array) for key, array in weights.items()}
    blob, contents.placed = arrays.store_named(named, storage)
    value, _ = _inputs.store_result(model, "save_model()", contents, "model")

    place = desk.place()
    record: Json = {"name": name, "tags": tags, "metadata": metadata, "about": description}
    if job := place.get("job_id"):
        record["repeat_mark"] = digest_of(repr((job, value["digest"], tags, metadata)))
    if job and place["world_size"] > 1:
        _saves[name] += 1
        # Replicas differ in their buffers, such as batch norm's, and may each give their own loss as metadata.
        alike = job, place["attempt"], _saves[name], tags, [named[key].hash for key in learned]
        record["peer_mark"] = digest_of(repr(alike))
    record |= {"weights": blob, "value": value, "lineage": lineage.of_this_process(place, storage)}
    saved = storage.driver.ask("save_model", owner=storage.owner, model=record)
    _note("saved", saved["id"], saved["stamp"])
    return str(saved["id"])


def load_model(name: str) -> Any:
    """The newest version of "name", or "name:3", or the newest with a tag as "name:best". It arrives on the CPU."""
    if not isinstance(name, str):
        raise TypeError(f'load_model() takes a name such as "digits" or "digits:3", not {name!r}')
    storage = _storage()
    found = storage.driver.ask("load_model", owner=storage.owner, query=name)
    _note("models", name, found["stamp"])
    if "error" in found:
        raise OarlockError(found["error"])
    lineage.loaded[found["id"]] = None
    try:
        return decode.decode(found["value"], storage)
    except (ImportError, AttributeError) as error:
        hint = f"`oarlock models {found['id']} --get DIR` gives its code and its weights"
        raise OarlockError(f"{found['id']} needs code that is not here: {error}; {hint}") from error


os.register_at_fork(after_in_child=_driver_of_script.cache_clear)
