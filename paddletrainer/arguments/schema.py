"""The JSON Schema of a config file, with which an editor completes and checks it."""

import typing
from collections.abc import Iterable
from dataclasses import MISSING
from pathlib import Path
from typing import Any

from paddletrainer.arguments.fields import Field, Support, by_topic
from paddletrainer.arguments.names import aliases
from paddletrainer.arguments.options import OPTION_WORDS
from paddletrainer.arguments.secrets import plain
from paddletrainer.arguments.values import item_type, members, named_choices
from paddletrainer.errors import UserError

Schema = dict[str, Any]

# The parser also takes a number in quotes and a switch as 0 or 1, as many existing configs have them.
_SCALARS: dict[Any, Schema] = {
    bool: {"enum": [True, False, 1, 0, "true", "false"]},
    int: {"type": ["integer", "string"], "pattern": r"^[-+]?\d+$"},
    float: {"type": ["number", "string"], "pattern": r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"},
    str: {"type": "string"},
    Path: {"type": "string"},
    dict: {"type": "object"},
}
_BOUND_KEYWORDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")  # in the order of `Bounds`


def json_schema(dataclass_types: Iterable[type], title: str) -> Schema:
    """Return the schema of a file that fills these dataclasses. No key is required, since a flag may supply it."""
    properties: dict[str, Schema] = {}
    for field in (field for cls in dataclass_types for field in by_topic(cls)):
        properties.setdefault(field.name, _property(field))
    for alias, name in aliases(properties).items():
        properties[alias] = properties[name] | {"description": f"Another name of {name}."}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": title,
        "type": "object",
        "properties": {"$schema": {"type": "string"}, **properties},
        "additionalProperties": False,
    }


def _property(field: Field) -> Schema:
    if field.support is Support.REFUSED:
        harmless = [value for value in (field.default, None, False, 0, 1, "") if _accepts(field, value)]
        forms: list[Schema] = [{"enum": list({repr(value): value for value in harmless}.values())}]
    else:
        forms = [*_forms(field), *([{"type": "null"}] if _accepts(field, None) else [])]
    limits = zip(_BOUND_KEYWORDS, field.declaration.bounds, strict=True) if field.declaration else ()
    return {
        "description": field.summary,
        **({} if field.default is MISSING else {"default": plain(field.default, field.name)}),
        **(forms[0] if len(forms) == 1 else {"anyOf": forms}),
        **{keyword: limit for keyword, limit in limits if limit is not None},
    }


def _accepts(field: Field, value: Any) -> bool:
    try:
        field.read(value)
    except UserError:
        return False
    return True


def _forms(field: Field) -> list[Schema]:
    if not (field.declaration and field.declaration.read):
        return [form for kind in members(field.annotation) for form in _type_forms(kind, field.choices)]
    known = list(OPTION_WORDS.get(field.name, field.choices))
    text = {"type": "string"} | (
        {"pattern": f"^[ ,]*(({'|'.join(known)})([ ,]+|$))*$", "examples": known} if known else {}
    )
    others = [{"type": kind} for kind, sample in (("boolean", True), ("object", {})) if _accepts(field, sample)]
    return [text, {"type": "array", "items": text}, *others]


def _type_forms(kind: Any, choices: list[Any]) -> list[Schema]:
    if items := item_type(kind):
        forms = [form for member in members(items) for form in _type_forms(member, choices)]
        if item_type(items):
            return [{"type": "array", "items": forms[0]}]
        return [{"type": "array", "items": {"anyOf": forms}}, *forms]
    if choices or named_choices(kind):
        allowed = choices or list(named_choices(kind))
        return [{"enum": [*allowed, False] if "no" in allowed else allowed}]  # YAML 1.1 reads a bare `no` as false.
    return [_SCALARS.get(typing.get_origin(kind) or kind, {})]
