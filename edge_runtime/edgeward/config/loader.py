"""Loads a typed configuration from a YAML file, environment variables and flags."""

import difflib
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args, get_origin

import msgspec
import yaml

from edgeward.base.errors import InputError

MAX_CONFIG_BYTES = 1_000_000
_INVALID_WHITESPACE = {"\t": "a tab", "\xa0": "a no-break space"}
_BOOLEAN_ALIASES = {"yes": "true", "on": "true", "no": "false", "off": "false"}


class ConfigSection(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The base class of a group of settings. `__post_init__` may raise ValueError to reject them."""


# A setting's `Meta(extra=...)` may hold a validator under "check", which raises ValueError, and a converter
# under "read". For a list, each is applied to every item.
FilePath = Annotated[str, msgspec.Meta(extra={"read": os.path.expanduser})]
ConfigT = TypeVar("ConfigT", bound=msgspec.Struct)


def load_config(
    config_type: type[ConfigT],
    path: Path | None = None,
    flags: Mapping[str, Any] = {},
    env_prefix: str | None = None,
) -> ConfigT:
    """Return a `config_type` whose values come from `flags`, else the environment, else the file `path`.

    `flags` maps dotted keys to values, where None and () mean that the flag was not given. The environment is
    read only if `env_prefix` is given. Raise InputError, naming the source, for an unknown key or an invalid
    value.
    """
    values: dict[str, Any] = {}
    if path is not None and (root := _parse_yaml(path)) is not None:
        values = _read_section(config_type, root, path, "")
    for key, annotation in _list_leaf_settings(config_type):
        variable = f"{env_prefix}_{key.replace('.', '__').upper()}"
        if flags.get(key) not in (None, ()):
            _set_nested_value(values, key, _convert_value(flags[key], annotation, key))
        elif env_prefix and os.environ.get(variable):
            _set_nested_value(values, key, _convert_value(os.environ[variable], annotation, variable))
    try:
        return msgspec.convert(values, config_type)
    except msgspec.ValidationError as error:
        raise InputError(f"{path or 'settings'}: {error}") from None


def _parse_yaml(path: Path) -> yaml.Node | None:
    """Return the file's node tree, which keeps line numbers and unconverted scalars. None if it is empty."""
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise InputError(f"{path}: over the limit of {MAX_CONFIG_BYTES:,} bytes for a configuration")
    try:
        return yaml.compose(path.read_bytes(), yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        line_number, text = (mark.line + 1, mark.buffer or "") if mark else (1, "")
        whitespace_names = [name for character, name in _INVALID_WHITESPACE.items() if character in text]
        hint = f". The file has {whitespace_names[0]}: use plain spaces." if whitespace_names else ""
        raise InputError(f"{path}, line {line_number}: not valid YAML: {error.problem}{hint}") from None
    except (yaml.YAMLError, RecursionError):
        raise InputError(f"{path}: not YAML text. Save it as UTF-8.") from None


def _read_section(
    section_type: type[msgspec.Struct], node: yaml.Node, path: Path, prefix: str
) -> dict[str, Any]:
    """Convert the mapping `node` to values of `section_type`. `prefix` is its dotted key, for errors."""
    if not isinstance(node, yaml.MappingNode):
        line_number = node.start_mark.line + 1
        raise InputError(f"{path}, line {line_number}: expected lines of the form `key: value` here")
    field_types = {field.name: field.type for field in msgspec.structs.fields(section_type)}
    values: dict[str, Any] = {}
    seen_keys = set()
    for key_node, value_node in node.value:
        key, location = str(key_node.value), f"{path}, line {key_node.start_mark.line + 1}"
        if key not in field_types:
            suggestions = difflib.get_close_matches(key.lower(), field_types, n=1)
            hint = (
                f"Did you mean {suggestions[0]}?" if suggestions else f"Known here: {', '.join(field_types)}."
            )
            raise InputError(f"{location}: unknown setting {prefix + key!r}. {hint}")
        if key in seen_keys:
            raise InputError(f"{location}: {prefix}{key} is set twice. Keep one.")
        seen_keys.add(key)
        if value_node.tag.endswith(":null"):
            continue
        if _is_section(field_types[key]):
            values[key] = _read_section(field_types[key], value_node, path, f"{prefix}{key}.")
        else:
            values[key] = _convert_value(
                _read_raw_value(value_node, location), field_types[key], f"{location}: {prefix}{key}"
            )
    return values


def _read_raw_value(node: yaml.Node, location: str, depth: int = 0) -> Any:
    """Return `node` with every scalar as its source text.

    The setting's type decides the conversion later, so `site: 007` stays "007".
    """
    if isinstance(node, yaml.ScalarNode):
        return node.value
    if depth > 2:
        raise InputError(f"{location}: nested more deeply than any setting is")
    if isinstance(node, yaml.SequenceNode):
        return [_read_raw_value(item, location, depth + 1) for item in node.value]
    key_counts = Counter(str(key.value) for key, _ in node.value)
    if duplicate_keys := [key for key, count in key_counts.items() if count > 1]:
        raise InputError(f"{location}: {duplicate_keys[0]!r} is set twice. Keep one.")
    return {str(key.value): _read_raw_value(item, location, depth + 1) for key, item in node.value}


def _convert_value(value: Any, annotation: Any, location: str) -> Any:
    """Convert `value` to the type `annotation`, and apply that type's validators and converters."""
    if isinstance(value, str):
        value = value.strip()
        if annotation is bool:
            value = _BOOLEAN_ALIASES.get(value.lower(), value)
        elif get_origin(annotation) in (list, tuple):
            value = value.replace(",", " ").split()
    try:
        converted = msgspec.convert(value, annotation, strict=False)
        for extra in (meta.extra for meta in _find_metadata(annotation) if meta.extra):
            if "check" in extra:
                _apply_to_items(extra["check"], converted)
            if "read" in extra:
                converted = _apply_to_items(extra["read"], converted)
    except msgspec.ValidationError as error:
        raise InputError(f"{location} cannot be {value!r}. {error}.") from None
    except ValueError as error:
        # A validator writes its own message, so that it can omit a value that may be secret.
        raise InputError(f"{location}: {error}") from None
    return converted


def _apply_to_items(function: Callable[[Any], Any], value: Any) -> Any:
    return tuple(map(function, value)) if isinstance(value, list | tuple) else function(value)


def _find_metadata(annotation: Any) -> Iterator[msgspec.Meta]:
    for argument in get_args(annotation):
        yield from [argument] if isinstance(argument, msgspec.Meta) else _find_metadata(argument)


def _is_section(annotation: Any) -> bool:
    return get_origin(annotation) is None and isinstance(annotation, type(msgspec.Struct))


def _list_leaf_settings(section_type: type[msgspec.Struct], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the type of each setting in `section_type` and its subsections."""
    for field in msgspec.structs.fields(section_type):
        if _is_section(field.type):
            yield from _list_leaf_settings(field.type, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, field.type


def _set_nested_value(values: dict[str, Any], key: str, value: Any) -> None:
    *sections, name = key.split(".")
    for section in sections:
        values = values.setdefault(section, {})
    values[name] = value
