"""Finds and reads the settings file."""

import os
import tomllib
from numbers import Number
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from overlaptrace.model.settings import NamedSettings, Settings
from overlaptrace.parsers.content import read_text
from overlaptrace.support.errors import InputError, unknown_name

SETTINGS_NAME = "overlaptrace.toml"
_PYPROJECT = "pyproject.toml"

_S = TypeVar("_S", bound=msgspec.Struct)


def load_settings(path: str | os.PathLike[str] | None = None) -> Settings:
    """Settings from `path`, or else from the nearest settings file in or above this folder."""
    if path is not None:
        if (found := _read(Path(path))) is None:
            raise InputError.about(
                path, "bad_settings", "it has no [tool.overlaptrace] table.", "Add one."
            )
        return NamedSettings(**msgspec.structs.asdict(found), config=os.fspath(path))
    here = Path.cwd()
    for folder in (here, *here.parents):
        for name in (SETTINGS_NAME, _PYPROJECT):
            if (folder / name).is_file() and (found := _read(folder / name)) is not None:
                return found
        if (folder / ".git").exists():
            break
    return Settings()


def override(settings: _S, **changes: object) -> _S:
    """A validated copy with each change that is not None: how flags win over the file."""
    for key in changes:
        if key not in settings.__struct_fields__:
            raise InputError(unknown_name("setting", key, settings.__struct_fields__))
    given = {key: value for key, value in changes.items() if value is not None}
    if not given:
        return settings
    try:
        return msgspec.convert(msgspec.to_builtins(settings) | _builtin(given), type(settings))
    except msgspec.ValidationError as error:
        raise InputError(_plain(error)) from None


def _read(path: Path) -> Settings | None:
    """None for a pyproject.toml that says nothing about overlaptrace."""
    text = read_text(path)
    shared = path.name == _PYPROJECT
    if shared and "overlaptrace" not in text:
        return None
    try:
        table = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError.about(
            path, "bad_settings", f"not valid TOML: {error}.", "Correct that line."
        ) from None
    tool = table.get("tool")
    if isinstance(tool, dict) and "overlaptrace" in tool and (shared or len(table) == 1):
        table = tool["overlaptrace"]
    elif shared:
        return None
    return parse_settings(table, path)


def parse_settings(table: object, path: Path | str) -> Settings:
    """`path` names the table's origin in errors."""
    table = _builtin(table)
    _check_keys(path, table, inspect.type_info(Settings), "")
    try:
        return msgspec.convert(table, Settings)
    except msgspec.ValidationError as error:
        raise InputError.about(
            path, "bad_settings", f"{_plain(error)}.", "Correct that setting."
        ) from None


def _check_keys(
    path: Path | str, value: Any, expected: inspect.Type, prefix: str, within: str = ""
) -> None:
    """msgspec would refuse an unknown key too, but without suggesting the right one."""
    if isinstance(expected, inspect.StructType) and isinstance(value, dict):
        fields = {field.encode_name: field.type for field in expected.fields}
        for key, item in value.items():
            if key not in fields:
                valid = [prefix + name for name in fields]
                raise InputError.about(
                    path, "bad_settings", unknown_name("setting", f"{prefix}{key}", valid)
                )
            _check_keys(path, item, fields[key], f"{prefix}{key}.")
    elif isinstance(expected, inspect.CollectionType) and isinstance(value, list):
        for item in value:
            _check_keys(path, item, expected.item_type, prefix)
    elif isinstance(expected, inspect.DictType) and isinstance(value, dict):
        for key, item in value.items():
            _check_keys(path, item, expected.value_type, "value", f"{prefix}{key}: ")
    elif isinstance(expected, inspect.LiteralType) and value not in expected.values:
        choices = map(str, expected.values)
        raise InputError.about(
            path, "bad_settings", within + unknown_name(prefix.rstrip("."), str(value), choices)
        )
    elif isinstance(expected, inspect.UnionType):
        for member in expected.types:
            _check_keys(path, value, member, prefix)


def _builtin(value: Any) -> Any:
    """A caller may give a path for text, or one of numpy's numbers."""
    if isinstance(value, dict):
        return {key: _builtin(item) for key, item in value.items()}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.item() if isinstance(value, Number) and hasattr(value, "item") else value


def _plain(error: msgspec.ValidationError) -> str:
    return str(error).replace(" - at `$.", " in `")
