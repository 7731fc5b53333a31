"""Convert the components of a pipeline to a snapshot and back, with no pickle and no I/O.

Every class with persistent state declares `STATE_FIELDS = {"stored key": "attribute_name"}`. The keys are
part of the stored format; the attribute names are not. An attribute holds one of:

- an object that has `STATE_FIELDS` itself, whose keys are appended to the parent's after a dot;
- a named tuple of arrays. It cannot have a class variable, so its `get_stored_items()` gives the keys;
- an array, which is restored in place unless the attribute is None;
- a value that msgspec can encode. It is decoded as the type in the class's annotation or the property's
  return annotation, or else as the type of its current value.

A change to the keys, shapes or dtypes must be declared in migrations.py.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple, get_type_hints

import msgspec
import numpy as np

from edgeward.base.versioned_json import CorruptFileError
from edgeward.records.stored_dtype import get_stored_dtype

Snapshot = Mapping[str, np.ndarray | bytes]  # by dotted key; bytes are MessagePack

# A graph component is named after its bundle's version, so a snapshot may hold that of another bundle.
_GRAPH_COMPONENT_PREFIX = "graph-"


class _StateField(NamedTuple):
    """One stored value of a pipeline, with the attribute that holds it."""

    key: str
    value: object
    owner: object = None  # None for an array in a named tuple, which is only restored in place
    attribute: str = ""


class _ShapeMismatchError(Exception):
    """A stored array and its table differ in shape, because the `limits` settings have changed."""


def create_snapshot(components: Mapping[str, object]) -> Snapshot:
    """Return a snapshot of `components`. Its arrays are not copies, so store it before they change."""
    return {
        field.key: _encode_value(field.value)
        for name, component in components.items()
        for field in _iterate_fields(_StateField(name, component))
    }


def restore_snapshot(
    components: Mapping[str, object], snapshot: Snapshot, on_error: Callable[[str], None] | None = None
) -> list[str]:
    """Restore each of `components` from `snapshot`, either completely or not at all.

    Return the names of the components that were not restored because their tables have changed size.

    A missing key, an unknown key or a value of the wrong type raises CorruptFileError. If `on_error` is
    given, it is called with the message instead, and the other components are still restored. An empty
    snapshot and the graph component of another bundle version are not errors.
    """
    report_error = on_error or _raise_corrupt_file_error
    stored_components = _group_by_component(snapshot)
    for name in stored_components:
        if name not in components and not name.startswith(_GRAPH_COMPONENT_PREFIX):
            report_error(f"the snapshot has the unknown component {name!r}")
    resized_names = []
    for name, component in components.items():
        if name in stored_components:
            try:
                _restore_component(component, name, stored_components[name])
            except _ShapeMismatchError:
                resized_names.append(name)
            except CorruptFileError as error:
                report_error(str(error))
        elif snapshot and not name.startswith(_GRAPH_COMPONENT_PREFIX):
            report_error(f"the snapshot lacks the component {name!r}")
    return resized_names


def _raise_corrupt_file_error(message: str) -> None:
    raise CorruptFileError(message)


def _iterate_fields(parent: _StateField) -> Iterator[_StateField]:
    """Yield the arrays and encodable values under `parent`, or `parent` itself if it is one."""
    owner = parent.value
    if hasattr(owner, "STATE_FIELDS"):
        for key, attribute in owner.STATE_FIELDS.items():
            value = getattr(owner, attribute)
            yield from _iterate_fields(_StateField(f"{parent.key}.{key}", value, owner, attribute))
    elif hasattr(owner, "get_stored_items"):
        for key, value in owner.get_stored_items().items():
            yield from _iterate_fields(_StateField(f"{parent.key}.{key}", value))
    else:
        yield parent


def _encode_value(value: object) -> np.ndarray | bytes:
    if isinstance(value, np.ndarray):
        return value.view(get_stored_dtype(value.dtype)) if value.dtype.names else value
    return msgspec.msgpack.encode(value)


def _group_by_component(snapshot: Snapshot) -> dict[str, dict[str, np.ndarray | bytes]]:
    stored_components: dict[str, dict[str, np.ndarray | bytes]] = {}
    for key, value in snapshot.items():
        stored_components.setdefault(key.partition(".")[0], {})[key] = value
    return stored_components


def _restore_component(component: object, name: str, stored_values: Snapshot) -> None:
    """Validate every key and value of one component, and only then assign them."""
    fields = {field.key: field for field in _iterate_fields(_StateField(name, component))}
    key_errors = [f"lacks the key {key!r}" for key in fields if key not in stored_values]
    key_errors += [f"has the unknown key {key!r}" for key in stored_values if key not in fields]
    if key_errors:
        raise CorruptFileError(f"the snapshot {' and '.join(key_errors)}")
    assignments = []
    for key, field in fields.items():
        try:
            assignments.append(_prepare_assignment(field, stored_values[key]))
        except (ValueError, msgspec.DecodeError) as error:
            raise CorruptFileError(f"the snapshot has an invalid value for {key!r}: {error}") from None
    for assign in assignments:
        assign()


def _prepare_assignment(field: _StateField, stored_value: np.ndarray | bytes) -> Callable[[], None]:
    """Return a function that assigns `stored_value` to `field`. Raise ValueError if its type is wrong."""
    if isinstance(stored_value, bytes):
        if field.owner is None:
            raise ValueError("expected an array, got MessagePack")
        decoded = msgspec.msgpack.decode(stored_value, type=_get_field_type(field))
        return partial(setattr, field.owner, field.attribute, decoded)
    if field.value is None:  # a copy, because the snapshot can hold the arrays of a running pipeline
        return partial(setattr, field.owner, field.attribute, stored_value.copy())
    if not isinstance(field.value, np.ndarray):
        raise ValueError("expected MessagePack, got an array")
    stored_dtype = get_stored_dtype(field.value.dtype)
    if stored_value.dtype != stored_dtype:
        raise ValueError(f"expected dtype {stored_dtype}, got {stored_value.dtype}")
    if stored_value.shape != field.value.shape:
        raise _ShapeMismatchError
    return partial(np.copyto, field.value.view(stored_dtype), stored_value)


def _get_field_type(field: _StateField) -> Any:
    descriptor = getattr(type(field.owner), field.attribute, None)
    if isinstance(descriptor, property):
        return get_type_hints(descriptor.fget)["return"]
    return get_type_hints(type(field.owner)).get(field.attribute, type(field.value))
