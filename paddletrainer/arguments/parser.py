"""Fills dataclasses from flags, from a config file, or from a file followed by flags that override it."""

import argparse
import os
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

from paddletrainer.arguments import files
from paddletrainer.arguments.fields import Field, by_topic, describe, meanings_of
from paddletrainer.arguments.files import PathLike
from paddletrainer.arguments.findings import one_notice, reject
from paddletrainer.arguments.flags import add_flags
from paddletrainer.arguments.misspellings import key_suggestion
from paddletrainer.arguments.names import own_name
from paddletrainer.arguments.secrets import without_logins
from paddletrainer.arguments.settings import read_fields
from paddletrainer.errors import UserError

_Read = Callable[[PathLike], dict[str, Any]]
_MOST_UNKNOWN = 200  # A file with more unknown keys is not a config at all.
_EPILOG = "A switch may stand alone or take true or false. One that is on by default is also turned off by --no_NAME."


class _UsageExit(UserError, SystemExit):
    """Ends a script with status 2 and no traceback, as argparse does, and is the ValueError that callers catch."""

    def __init__(self, message: str) -> None:
        SystemExit.__init__(self, message)
        self.code = 2


class PdArgumentParser(argparse.ArgumentParser):
    """An `ArgumentParser` whose arguments are the fields of one dataclass or of several.

    Each parse method returns an instance of each dataclass, in order. A namespace follows if `add_argument` was
    used, and then the remaining strings if they were asked for. Otherwise, remaining strings are an error.
    """

    _fields: Sequence[Field] = ()

    def __init__(self, dataclass_types: type | Iterable[type], **kwargs: Any) -> None:
        kwargs = {"allow_abbrev": False, "usage": "%(prog)s [--NAME VALUE ...]", "epilog": _EPILOG, **kwargs}
        super().__init__(**kwargs)
        self.dataclass_types = [dataclass_types] if isinstance(dataclass_types, type) else list(dataclass_types)
        fields = [field for cls in self.dataclass_types for field in by_topic(cls)]
        own = {field.name for field in fields if field.declaration is None}
        self._fields = [field for field in fields if not (field.gives_way and field.name in own)]
        self._names = {field.name for field in self._fields}
        self._is_splitting = False
        add_flags(self, self._fields)

    def add_argument(self, *flags: str, **options: Any) -> argparse.Action:
        """Add a flag of the script's own. It may have the name of a field that gives way, and then replaces it."""
        replaced = {field.name for field in self._fields if field.gives_way and f"--{field.name}" in flags}
        if not replaced:
            return super().add_argument(*flags, **options)
        self._fields = [field for field in self._fields if field.name not in replaced]
        self._names -= replaced
        return self.add_argument_group(conflict_handler="resolve").add_argument(*flags, **options)

    def parse_command(self, argv: Sequence[str], return_remaining_strings: bool = False) -> tuple[Any, ...]:
        """Parse `[config.json | config.yaml] [--flag value ...]`. It prints no error, but raises a `UserError`."""
        self.usage = "%(prog)s [CONFIG] [--NAME VALUE ...]"
        return self._parse(files.read_config, *_file_and_flags(argv), keep_leftovers=return_remaining_strings)

    def parse_args_into_dataclasses(
        self,
        args: Sequence[str] | None = None,
        return_remaining_strings: bool = False,
        look_for_args_file: bool = True,
        args_filename: str | None = None,
    ) -> tuple[Any, ...]:
        """Parse flags. They override the words in `args_filename`, by default `<script>.args`, if that file exists."""
        with self._exiting():
            argv = list(sys.argv[1:] if args is None else args)
            path = args_filename or f"{os.path.splitext(sys.argv[0] if sys.argv else '')[0]}.args"
            if (args_filename or look_for_args_file) and os.path.isfile(path):
                argv = _words_in(path) + argv
            return self._parse(files.read_config, None, argv, return_remaining_strings)

    def parse_json_file(self, json_file: PathLike, return_remaining_strings: bool = False) -> tuple[Any, ...]:
        return self._parse_or_exit(files.read_config, json_file, [], return_remaining_strings)

    def parse_yaml_file(self, yaml_file: PathLike, return_remaining_strings: bool = False) -> tuple[Any, ...]:
        return self._parse_or_exit(files.read_yaml, yaml_file, [], return_remaining_strings)

    def parse_json_file_and_cmd_lines(self, return_remaining_strings: bool = False) -> tuple[Any, ...]:
        """Parse the file that the script's first argument names, and the flags after it, which override it."""
        return self._parse_or_exit(files.read_config, *_file_and_flags(sys.argv[1:]), return_remaining_strings)

    def parse_yaml_file_and_cmd_lines(self, return_remaining_strings: bool = False) -> tuple[Any, ...]:
        return self._parse_or_exit(files.read_yaml, *_file_and_flags(sys.argv[1:]), return_remaining_strings)

    def parse_python_file_and_cmd_lines(self, return_remaining_strings: bool = False) -> tuple[Any, ...]:
        """Run a Python file, and parse the flags after it. Its variables and its dicts' entries are the settings."""
        return self._parse_or_exit(files.read_python, *_file_and_flags(sys.argv[1:]), return_remaining_strings)

    def parse_dict(self, args: Mapping[str, Any]) -> tuple[Any, ...]:
        values, problems = self._renamed(args)
        unknown = [name for name in values if name not in self._names]
        return self._build(values, problems + self._unknown_keys(unknown, None))

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Return one namespace of all converted values and defaults, and the remaining strings, as argparse does."""
        with self._exiting():
            namespace, leftovers = self._split(args, namespace)
            values, problems = read_fields(self._fields, vars(namespace))
            reject(problems)
        vars(namespace).update({field.name: field.default for field in self._fields} | values)
        return namespace, leftovers

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        namespace, leftovers = self.parse_known_args(args, namespace)
        with self._exiting():
            reject(self._unknown_flags(leftovers))
        return namespace

    def error(self, message: str) -> NoReturn:
        """Raise a `UserError` during parsing. When a script calls this method, exit as argparse does."""
        if self._is_splitting:
            raise UserError(message)
        super().error(message)

    def _split(self, argv: Sequence[str] | None, namespace: Any = None) -> tuple[argparse.Namespace, list[str]]:
        """Return the flags' values as they were typed, and the words that are left."""
        self._is_splitting = True
        try:
            return super().parse_known_args(argv, namespace)
        finally:
            self._is_splitting = False

    @contextmanager
    def _exiting(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            print(f"{self.prog}: error: {error}", file=sys.stderr)
            raise _UsageExit(str(error)) from None

    def _parse_or_exit(self, read: _Read, path: PathLike | None, argv: Sequence[str], keep: bool) -> tuple[Any, ...]:
        with self._exiting():
            return self._parse(read, path, argv, keep)

    def _parse(self, read: _Read, path: PathLike | None, argv: Sequence[str], keep_leftovers: bool) -> tuple[Any, ...]:
        if {"-h", "--help"} & set(argv) and self.add_help:
            self._split(["--help"])
        stored, problems = self._renamed({} if path is None else read(path))
        added = {action.dest for action in self._actions} - self._names - {"help"}
        stored_words = [word for name in stored if name in added for word in self._as_flag(name, stored[name])]
        # No flag gives None, so it marks the fields that were not typed.
        untyped = argparse.Namespace(**dict.fromkeys(self._names))
        namespace, leftovers = self._split([*stored_words, *argv], untyped)
        typed = {name: value for name in self._names if (value := vars(namespace).pop(name)) is not None}
        unknown = [name for name in stored if name not in self._names and name not in added]
        if keep_leftovers:
            leftovers = [word for name in unknown for word in self._as_flag(name, stored[name])] + leftovers
        else:
            problems += self._unknown_keys(unknown, path) + self._unknown_flags(leftovers)
        instances = self._build(self._defaults | stored | typed, problems)
        return (*instances, *([namespace] if vars(namespace) else []), *([leftovers] if keep_leftovers else []))

    def _build(self, given: Mapping[str, Any], problems: list[str]) -> tuple[Any, ...]:
        """Build the dataclasses. All values are checked first, because building one may import Paddle."""
        readings = {cls: read_fields(self._fields_of(cls), given) for cls in self.dataclass_types}
        reject([*problems, *(problem for _, found in readings.values() for problem in found)])
        with one_notice():
            return tuple(cls(**readings[cls][0]) for cls in self.dataclass_types)

    def _fields_of(self, cls: type) -> list[Field]:
        """Return the fields that this parser fills: all but those that have given way to the script's own."""
        kept = {field.name for field in self._fields if field.gives_way}
        return [field for field in describe(cls).values() if not field.gives_way or field.name in kept]

    def _renamed(self, settings: Mapping[Any, Any]) -> tuple[dict[str, Any], list[str]]:
        values: dict[str, Any] = {}
        problems = []
        for key, value in settings.items():
            name = own_name(str(key), self._names) or str(key)
            if values.setdefault(name, value) is not value and values[name] != value:
                problems.append(f"{name} is set twice, under two of its names, to different values. Keep one.")
        # Editors read this key, to find the schema.
        values.pop("$schema", None)
        return values, problems

    def _as_flag(self, name: str, value: Any) -> list[str]:
        """Return a setting from a file, in the words that a flag would give it."""
        action = next((action for action in self._actions if action.dest == name and action.option_strings), None)
        flag = action.option_strings[0] if action else f"--{name}"
        if action and action.nargs == 0:
            return [flag] if (getattr(value, "value", value) == action.const) else []
        return [] if value is None else [flag, *map(str, value if isinstance(value, list) else [value])]

    def _unknown_keys(self, names: Sequence[str], path: PathLike | None) -> list[str]:
        where = f"{path}: " if path else ""
        listed, meanings = names[:_MOST_UNKNOWN], meanings_of(self._fields)
        return [f"{where}{name[:100]} is not a known setting.{key_suggestion(name, meanings)}" for name in listed]

    def _unknown_flags(self, leftovers: Sequence[str]) -> list[str]:
        """Describe the unknown flags. The words after one are not quoted, because they may be secrets."""
        flags = [word.partition("=")[0] for word in leftovers if word.startswith("--")]
        meanings = meanings_of(self._fields)
        for action in self._actions:
            for name in (flag[2:] for flag in action.option_strings if flag.startswith("--")):
                meanings.setdefault(name, name if meanings.get(action.dest, name) else None)
        problems = [f"{flag} is not a known flag.{key_suggestion(flag[2:], meanings, '--')}" for flag in flags]
        if leftovers and not leftovers[0].startswith("--"):
            word = without_logins(leftovers[0].partition("=")[0])
            problems.append(f"{word!r} belongs to no flag. Write --NAME VALUE, after the config file if there is one.")
        return problems


def _file_and_flags(argv: Sequence[str]) -> tuple[str | None, Sequence[str]]:
    return (argv[0], argv[1:]) if argv and not argv[0].startswith("-") else (None, argv)


def _words_in(path: str) -> list[str]:
    text = files.read_text(path)
    try:
        return shlex.split(text, comments=True)
    except ValueError as error:
        raise UserError(f"{path}: {error}.") from None
