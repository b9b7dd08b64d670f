"""Converts and checks typed values. Arguments, model configs and adapter configs all use these checks."""

import argparse
import json
import math
import numbers
import operator
import os
import reprlib
import types
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum, EnumMeta
from pathlib import Path
from typing import Any, Literal, NamedTuple

from paddletrainer.arguments.misspellings import suggestion
from paddletrainer.arguments.secrets import without_logins

_BOOLEANS = dict.fromkeys(("true", "yes", "t", "y", "1"), True) | dict.fromkeys(("false", "no", "f", "n", "0"), False)
_DESCRIPTIONS = {bool: "true or false", int: "a whole number", float: "a number, such as 0.5 or 1e-4"}
_SEQUENCES = (list, tuple, Sequence)
_brief = reprlib.Repr()
_brief.maxstring = 120


class Expected(ValueError):
    """A value does not fit. The message is what follows `<field> is <value>, but it must be`."""


class Unquoted(str):
    """A scalar as it was typed in a file. Its field decides whether `1e5` or `no` is text, or is `value`."""

    value: Any

    @classmethod
    def of(cls, text: str, value: Any) -> "Unquoted":
        scalar = cls(text)
        scalar.value = value
        return scalar


class Bounds(NamedTuple):
    """The range in which a number must lie."""

    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None

    def check(self, value: Any) -> None:
        """Raise `Expected` for NaN, and for a number outside the range. Other types are not checked."""
        tests = {"at least": operator.ge, "above": operator.gt, "at most": operator.le, "below": operator.lt}
        bounds = {phrase: bound for phrase, bound in zip(tests, self, strict=True) if bound is not None}
        if isinstance(value, float) and (math.isnan(value) or (bounds and math.isinf(value))):
            raise Expected("a finite number")
        if isinstance(value, int | float) and not all(tests[phrase](value, bound) for phrase, bound in bounds.items()):
            raise Expected(" and ".join(f"{phrase} {bound}" for phrase, bound in bounds.items()))


def check_type(value: Any, kind: type) -> None:
    """Raise `Expected` unless `value` has the type already. This is for files that a program wrote."""
    if type(value) is not kind and (type(value), kind) != (int, float):
        raise Expected(_DESCRIPTIONS[kind])


def strtobool(v: str | bool) -> bool:
    """Read yes/no, true/false, t/f, y/n or 1/0, in any letter case. Made for the `type` of `add_argument`."""
    try:
        return _to_bool(v)
    except Expected as error:
        raise argparse.ArgumentTypeError(f"{v!r} must be {error}") from None


def shown(value: Any) -> str:
    """Format a value for a message: briefly, and as a config file would spell it."""
    if value is None or isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, Unquoted):
        return without_logins(value)[: _brief.maxstring]
    if isinstance(value, str):
        value = without_logins(value)  # before it is cut
    return without_logins(_brief.repr(value.value if isinstance(value, Enum) else value))


def members(annotation: Any) -> tuple[Any, ...]:
    """Return the types that `annotation` allows, apart from None."""
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    allowed = typing.get_args(annotation) if is_union else (annotation,)
    return tuple(member for member in allowed if member is not type(None))


def allows_none(annotation: Any) -> bool:
    return annotation is Any or type(None) in typing.get_args(annotation)


def item_type(annotation: Any) -> Any:
    """Return the type of the items if `annotation` is a list or a tuple, else None."""
    if (typing.get_origin(annotation) or annotation) not in _SEQUENCES:
        return None
    kinds = set(typing.get_args(annotation)) - {...}
    return kinds.pop() if len(kinds) == 1 else Any


def named_choices(annotation: Any) -> dict[str, Any]:
    """Return the choices of an enum or a Literal, by the text that selects each. Empty for any other type."""
    if isinstance(annotation, EnumMeta):
        return {str(member.value): member for member in typing.cast(Iterable[Enum], annotation)}
    if typing.get_origin(annotation) is Literal:
        return {str(choice): choice for choice in typing.get_args(annotation)}
    return {}


def convert(value: Any, annotation: Any) -> Any:
    """Convert `value` to the type `annotation`. For a type that no flag can express, the value is unchanged."""
    allowed = members(annotation)
    is_text = {str, Any, Path} & set(allowed) or any(item_type(member) for member in allowed)
    if allows_none(annotation) and (value is None or (not is_text and _is_word(value, "none", "null"))):
        return None
    return _convert_one(value, allowed[0]) if len(allowed) == 1 else _convert_any(value, allowed)


def choose(value: Any, choices: Mapping[str, Any]) -> Any:
    """Return the choice that `value` names, in any letter case."""
    typed = str(value.value if isinstance(value, Enum) else value).strip()
    if value is False and "no" in choices:  # Other YAML readers make that of a bare `no`.
        typed = "no"
    for name in (typed, *choices):
        if name in choices and name.lower() == typed.lower():
            return choices[name]
    raise Expected(f"one of {', '.join(choices)}.{suggestion(typed, choices)}")


def words(value: Any) -> list[str]:
    """Return the words of a text or of a list of texts, separated by spaces or commas."""
    items = value if isinstance(value, list | tuple) else [value]
    texts = [item.value if isinstance(item, Enum) else item for item in items]
    if not all(isinstance(text, str) for text in texts):
        raise Expected("a list of words, or a text of words separated by spaces")
    return list(dict.fromkeys(" ".join(texts).replace(",", " ").split()))


def _convert_one(value: Any, annotation: Any) -> Any:
    kind = typing.get_origin(annotation) or annotation
    if kind in _SCALARS:
        return _SCALARS[kind](value)
    if choices := named_choices(annotation):
        return choose(value, choices)
    if kind in _SEQUENCES:
        items = _to_list(value, item_type(annotation))
        return tuple(items) if kind is tuple else items
    if kind in (dict, Mapping):
        return _to_dict(value, (*typing.get_args(annotation), Any, Any)[1])
    return _untyped(value)


def _convert_any(value: Any, allowed: Sequence[Any]) -> Any:
    """Convert to a union. A value that has one of the types keeps it, and text gets the narrowest that fits."""
    if not isinstance(value, str) and type(value) in allowed:
        return _untyped(value)
    if bool in allowed and _is_word(value, "true", "false"):
        return _to_bool(value)
    if isinstance(value, str) and not isinstance(value, Unquoted) and {int, float}.isdisjoint(allowed):
        allowed = [str] if str in allowed else allowed
    failures = []
    for member in sorted(allowed, key=lambda member: {int: 0, float: 1, str: 3, bool: 4}.get(member, 2)):
        if item_type(member) and str in allowed and not isinstance(value, list | tuple):
            continue
        try:
            return _convert_one(value, member)
        except Expected as error:
            failures.append(str(error).rstrip("."))
    raise Expected(", or ".join(failures))


def _is_word(value: Any, *candidates: str) -> bool:
    return isinstance(value, str) and value.strip().lower() in candidates


def _to_bool(value: Any) -> bool:
    if (word := str(value).strip().lower()) not in _BOOLEANS:
        raise Expected(_DESCRIPTIONS[bool])
    return _BOOLEANS[word]


def _to_float(value: Any) -> float:
    if isinstance(value, str | numbers.Real) and not isinstance(value, bool):
        try:
            return float(value)
        except (ValueError, OverflowError):
            pass
    raise Expected(_DESCRIPTIONS[float])


def _to_int(value: Any) -> int:
    try:
        if not isinstance(value, bool) and (isinstance(value, numbers.Integral) or str(value).strip().isdecimal()):
            return int(value)
        if (number := _to_float(value)).is_integer():
            return int(number)
    except ValueError:
        pass
    raise Expected(_DESCRIPTIONS[int])


def _to_str(value: Any) -> str:
    if isinstance(value, Enum):
        value = value.value
    if isinstance(value, bool) or not isinstance(value, str | os.PathLike | numbers.Real):
        raise Expected("a text")
    return str(value)


def _to_list(value: Any, kind: Any) -> list[Any]:
    is_many = isinstance(value, Iterable) and not isinstance(value, str | Mapping)
    if item_type(kind) and not (is_many and all(isinstance(item, list | tuple) for item in value)):
        raise Expected("a list of lists, such as [[1, 2], [5, 8]]")
    try:
        return [convert(item, kind) for item in (value if is_many else [value])]
    except Expected as error:
        raise Expected(f"a list in which each item is {error}") from None


def _to_dict(value: Any, kind: Any) -> dict[Any, Any]:
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            value = None
    if not isinstance(value, Mapping):
        raise Expected('a JSON object, such as {"name": 1}')
    try:
        return {key: convert(item, kind) for key, item in value.items()}
    except Expected as error:
        raise Expected(f"an object in which each value is {error}") from None


def _untyped(value: Any) -> Any:
    if isinstance(value, Unquoted):
        return value.value
    if type(value) is list:
        return [_untyped(item) for item in value]
    if type(value) is dict:
        return {key: _untyped(item) for key, item in value.items()}
    return value


_SCALARS: dict[Any, Callable[[Any], Any]] = {
    bool: _to_bool,
    int: _to_int,
    float: _to_float,
    str: _to_str,
    Path: lambda value: Path(_to_str(value)),
}
