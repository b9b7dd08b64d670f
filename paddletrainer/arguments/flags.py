"""The command-line flag of each field. Values stay as they were typed, to be converted like those from a file."""

import argparse
import typing
from collections.abc import Collection, Sequence
from dataclasses import MISSING
from typing import Any

from paddletrainer.arguments.fields import Field, Support
from paddletrainer.arguments.names import aliases
from paddletrainer.arguments.secrets import plain
from paddletrainer.arguments.values import item_type, members

_METAVARS = {bool: "BOOL", int: "N", float: "X", str: "TEXT", dict: "JSON"}
_PASSED_ON = ("metavar", "nargs", "const")
_WITHOUT_EFFECT = "Keys of other tools that have no effect or are refused"


class _OneOrMore(argparse.Action):
    """Stores one word as itself, which also fills a list."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        setattr(namespace, self.dest, values[0] if len(values) == 1 else values)


def add_flags(parser: argparse.ArgumentParser, fields: Sequence[Field]) -> None:
    """Give `parser` a group of flags for each topic, and a last one for those that do nothing.

    Of fields that share a name, the first is shown.
    """
    by_name = {field.name: field for field in reversed(fields)}
    renames = aliases(by_name)
    topics = dict.fromkeys([*(field.topic for field in fields), _WITHOUT_EFFECT])
    groups = {topic: parser.add_argument_group(topic) for topic in topics}
    for field in fields:
        if by_name[field.name] is not field:
            continue
        group = groups[field.topic if field.support is Support.IMPLEMENTED else _WITHOUT_EFFECT]
        target: dict[str, Any] = {"dest": field.name, "default": argparse.SUPPRESS}
        group.add_argument(f"--{field.name}", help=_help(field), **target, **_shape(field))
        for alias in (alias for alias, name in renames.items() if name == field.name):
            group.add_argument(f"--{alias}", help=argparse.SUPPRESS, **target, **_shape(field))
        if _has_negation(field, by_name):
            group.add_argument(f"--no_{field.name}", help=argparse.SUPPRESS, action="store_false", **target)


def _has_negation(field: Field, names: Collection[str]) -> bool:
    return field.default is True and f"no_{field.name}" not in names


def _shape(field: Field) -> dict[str, Any]:
    kinds = members(field.annotation)
    items = next(filter(None, map(item_type, kinds)), None)
    scalar = (items and item_type(items)) or items or kinds[0]
    generic = _METAVARS.get(typing.get_origin(scalar) or scalar, "VALUE")
    shape: dict[str, Any] = {"metavar": "|".join(map(str, field.choices)) or generic}
    if field.declaration and field.declaration.read:
        shape |= {"nargs": "+", "action": _OneOrMore, "metavar": "WORD"}
    elif bool in kinds:
        shape |= {"nargs": "?", "const": True}
    elif items and item_type(items):
        shape |= {"nargs": "+", "action": "append"}
    elif items:
        shape |= {"nargs": "+", "action": _OneOrMore}
    return shape | {key: field.metadata[key] for key in _PASSED_ON if key in field.metadata}


def _help(field: Field) -> str:
    default = field.default
    if default is MISSING:
        ending = "Required."
    else:
        ending = "" if default is None or default == "" else f"Default: {plain(default, field.name)}."
    # A help text that was written for argparse has its percent signs doubled already.
    return f"{field.summary.replace('%%', '%')} {ending}".strip().replace("%", "%%")
