"""Reading a config file into plain data. Scalars keep the text that was typed, for their fields to interpret."""

import json
import os
import runpy
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from paddletrainer.arguments.values import Unquoted
from paddletrainer.errors import UserError

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 100_000

YAML_SUFFIXES = (".yaml", ".yml")
PathLike = str | os.PathLike[str]


class _Malformed(Exception):
    """The message says what is wrong with a file, and lacks only the file's name."""


def read_config(path: PathLike) -> dict[str, Any]:
    """The settings in a JSON file or, if its name says so, a YAML file."""
    return read_yaml(path) if Path(path).suffix.lower() in YAML_SUFFIXES else _read(path, _parse_json)


def read_yaml(path: PathLike) -> dict[str, Any]:
    return _read(path, _parse_yaml)


def read_python(path: PathLike) -> dict[str, Any]:
    """Run a Python file and take its top-level variables. The entries of a dict count as variables."""
    read_text(path)
    settings: dict[str, Any] = {}
    for name, value in runpy.run_path(os.fspath(path)).items():
        if not (name.startswith("_") or callable(value) or isinstance(value, ModuleType)):
            settings |= _flattened(name, value)
    return settings


def read_text(path: PathLike) -> str:
    try:
        with Path(path).expanduser().open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read the config file {path}: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise UserError(f"{path} is larger than {MAX_BYTES >> 20} MiB, the limit for a config file. Is it a data file?")
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: the text does not decode as UTF-8. Save the file as UTF-8.") from None
    return text


def _flattened(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        return {name: value}
    return {key: item for inner in value for key, item in _flattened(inner, value[inner]).items()}


def _read(path: PathLike, parse: Any) -> dict[str, Any]:
    text = read_text(path)
    if not text.strip():
        raise UserError(f"{path} is empty. It must hold settings by name.")
    try:
        settings = parse(text)
        _check_size(settings)
    except _Malformed as error:
        raise UserError(f"{path}{error}") from None
    except RecursionError:
        raise UserError(f"{path}: values are nested more than {MAX_DEPTH} deep.") from None
    if not isinstance(settings, dict):
        raise UserError(f'{path} must hold settings by name, such as {{"output_dir": "out"}}, and nothing around them.')
    return settings


def _check_size(settings: Any) -> None:
    """Counts each value as often as it is referred to, so that YAML's aliases cannot multiply or loop."""
    level, seen = [settings], 0
    for _ in range(MAX_DEPTH + 1):
        containers = [value for value in level if isinstance(value, dict | list)]
        seen += sum(map(len, containers))
        if seen > MAX_VALUES:
            raise _Malformed(f": it holds more than {MAX_VALUES:,} values, the limit for a config file.")
        level = [item for value in containers for item in (value.values() if isinstance(value, dict) else value)]
    if level:
        raise RecursionError


def _unique(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    """A key may be repeated only with the same value. Otherwise it is not known which one was meant."""
    settings: dict[Any, Any] = {}
    for key, value in pairs:
        if key in settings:
            _check_size([settings[key], value])
            if settings[key] != value:
                raise _Malformed(f": {str(key)[:100]} is set twice, to different values. Keep one.")
        settings[key] = value
    return settings


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_unique, parse_float=lambda typed: Unquoted.of(typed, float(typed)))
    except json.JSONDecodeError as error:
        raise _Malformed(f", line {error.lineno}, column {error.colno}: invalid JSON. {_json_cause(error)}") from None
    except ValueError:
        raise _Malformed(": it holds a number with thousands of digits.") from None


def _json_cause(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if "trailing comma" in error.msg or (before.endswith(",") and after.startswith(("}", "]"))):
        return "Remove the comma after the last item."
    if after.startswith(("//", "/*", "#")):
        return "JSON has no comments. Remove this one, or write the file as YAML."
    if after.startswith(("'", "\N{LEFT DOUBLE QUOTATION MARK}", "\N{RIGHT DOUBLE QUOTATION MARK}")):
        return 'Put text between plain double quotes (").'
    if after.startswith(("True", "False", "None")):
        return "Write true, false and null."
    if "escape" in error.msg:
        return "Write a backslash twice, or use / in a path."
    if "\0" in error.doc:
        return "It holds zero bytes, as UTF-16 does. Save the file as UTF-8."
    return f"{error.msg.removesuffix(' at')}."


def _parse_yaml(text: str) -> Any:
    import yaml

    class Loader(yaml.SafeLoader):
        def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
            value = super().construct_object(node, deep)
            is_typed = isinstance(node, yaml.ScalarNode) and not isinstance(value, str | None)
            return Unquoted.of(node.value, value) if is_typed else value

        def flatten_mapping(self, node: yaml.MappingNode) -> None:
            own = [(key, value) for key, value in node.value if key.tag != "tag:yaml.org,2002:merge"]
            if node not in checked:
                checked.add(node)
                _check_repeats(own)
            super().flatten_mapping(node)
            if len(node.value) > MAX_VALUES:
                raise _Malformed(f": it holds more than {MAX_VALUES:,} values, the limit for a config file.")

    checked: set[yaml.Node] = set()
    try:
        return yaml.load(text, Loader)
    except yaml.MarkedYAMLError as error:
        # Not the error's own text, which quotes the line and so may show a secret.
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise _Malformed(f"{line}: invalid YAML: {error.problem}.") from None
    except yaml.reader.ReaderError as error:
        line = f", line {text.count(chr(10), 0, error.position) + 1}"
        raise _Malformed(f"{line}: invalid YAML: {error.reason}. Save the file as UTF-8.") from None
    except ValueError as error:
        raise _Malformed(f": invalid YAML: {error}.") from None


def _check_repeats(pairs: list[tuple[Any, Any]]) -> None:
    seen: dict[str, Any] = {}
    for key, value in pairs:
        if not isinstance(key.value, str):
            continue
        earlier = seen.setdefault(key.value, value)
        if earlier is not value and not (isinstance(value.value, str) and earlier.value == value.value):
            raise _Malformed(f", line {key.start_mark.line + 1}: {key.value[:100]} is set twice. Keep one.")
