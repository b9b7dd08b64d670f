"""Declares fields, and says whether each is implemented, inert, not built or refused.

The checks, `--help`, the JSON Schema and the reference page are all made from these declarations.
"""

import dataclasses
import functools
import inspect
import sys
import types
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import MISSING, dataclass
from enum import Enum
from typing import Any, TypeVar

from paddletrainer.arguments import values
from paddletrainer.arguments.names import aliases
from paddletrainer.arguments.secrets import MASK, is_secret
from paddletrainer.arguments.values import Bounds, Expected, choose, item_type, members, shown
from paddletrainer.errors import UserError

_KEY = "paddletrainer"
Topic = TypeVar("Topic", bound=type)


class Support(Enum):
    IMPLEMENTED = "implemented"
    INERT = "inert"
    MEMORY_SAVER = "not built"
    REFUSED = "refused"


_NOTES = {Support.INERT: "No effect here.", Support.MEMORY_SAVER: "Not built.", Support.REFUSED: "Refused."}


@dataclass(frozen=True)
class Declaration:
    support: Support = Support.IMPLEMENTED
    bounds: Bounds = Bounds()
    read: Callable[[Any], Any] | None = None
    when: Callable[[Any], bool] | None = None
    cure: str = ""
    gives_way: bool = False


def setting(
    default: Any,
    help: str,
    *,
    choices: Sequence[Any] | None = None,
    at_least: float | None = None,
    at_most: float | None = None,
    above: float | None = None,
    below: float | None = None,
    read: Callable[[Any], Any] | None = None,
) -> Any:
    """Declare an implemented field. It is required if `default` is `dataclasses.MISSING`.

    `read` replaces the conversion to the annotated type. It must accept its own results, and raises `Expected`.
    """
    return _declare(default, help, Declaration(bounds=Bounds(at_least, above, at_most, below), read=read), choices)


def inert(
    default: Any, help: str, *, choices: Sequence[Any] | None = None, read: Callable[[Any], Any] | None = None
) -> Any:
    """Declare a field that cannot change results and has no effect here. One notice lists those that were set."""
    return _declare(default, help, Declaration(Support.INERT, read=read), choices)


def keyword_only(declared: Any) -> Any:
    """Keep a new field out of the positional ones, whose places scripts and subclasses rely on."""
    declared.kw_only = True
    return declared


def gives_way(topic: Topic) -> Topic:
    """Let a script's own field or flag replace any of this dataclass's fields, with its type, checks and effect."""
    for field in dataclasses.fields(topic):
        declaration = dataclasses.replace(field.metadata[_KEY], gives_way=True)
        field.metadata = types.MappingProxyType({**field.metadata, _KEY: declaration})
    return topic


def restore_order(cls: type, fields: dict[str, "dataclasses.Field[Any]"]) -> None:
    """Give each field of `cls` the position that it would have if the fields that give way did not exist."""
    inherited = [vars(base).get("__dataclass_fields__", {}) for base in reversed(cls.__mro__[1:])]
    firm = [name for each in inherited for name, field in each.items() if not _gives_way(field)]
    for name in dict.fromkeys([*firm, *inspect.get_annotations(cls), *fields]):
        if name in fields:
            fields[name] = fields.pop(name)


def _gives_way(field: "dataclasses.Field[Any]") -> bool:
    return _KEY in field.metadata and field.metadata[_KEY].gives_way


def memory_saver(default: Any, help: str) -> Any:
    """Declare a field that would save GPU memory but is not built. Setting it warns that the job may not fit."""
    return _declare(default, help, Declaration(Support.MEMORY_SAVER))


def refused(default: Any, help: str, *, cure: str = "", when: Callable[[Any], bool] | None = None) -> Any:
    """Declare a field that would change results and is not built.

    It is an error for a value that `when` accepts; without `when`, for any value but the default or an empty one.
    """
    when = when or (lambda value: bool(value) and value != default)
    return _declare(default, help, Declaration(Support.REFUSED, when=when, cure=cure))


def _declare(default: Any, help: str, declaration: Declaration, choices: Sequence[Any] | None = None) -> Any:
    metadata = {"help": help, _KEY: declaration} | ({"choices": choices} if choices else {})
    return dataclasses.field(default=default, metadata=metadata)


@dataclass(frozen=True)
class Field:
    """A field of any dataclass. One that a user wrote has no declaration."""

    name: str
    annotation: Any
    topic: str
    metadata: Mapping[str, Any]
    declaration: Declaration | None
    source: "dataclasses.Field[Any]"

    @property
    def help(self) -> str:
        return str(self.metadata.get("help", ""))

    @property
    def summary(self) -> str:
        """Return the help text, after a warning if the field is not implemented."""
        return f"{_NOTES.get(self.support, '')} {self.help}".strip()

    @property
    def support(self) -> Support:
        return self.declaration.support if self.declaration else Support.IMPLEMENTED

    @property
    def gives_way(self) -> bool:
        return bool(self.declaration and self.declaration.gives_way)

    @property
    def default(self) -> Any:
        """Return the default as it was written, or `dataclasses.MISSING`."""
        factory = self.source.default_factory
        return self.source.default if factory is MISSING else factory()

    @property
    def choices(self) -> list[Any]:
        """Return the allowed values of the field or of its items. The list is empty if any value is allowed."""
        kind = members(self.annotation)[0]
        listed = self.metadata.get("choices") or values.named_choices(item_type(kind) or kind).values()
        return [choice.value if isinstance(choice, Enum) else choice for choice in listed]

    @property
    def is_required(self) -> bool:
        return self.source.default is MISSING and self.source.default_factory is MISSING

    def read(self, value: Any) -> Any:
        """Convert and check a value. A bad or refused one raises a `UserError` that names the field."""
        if is_secret(self.name) and value == MASK:
            return self.default
        try:
            result = self._converted(value)
            if self.declaration:
                self.declaration.bounds.check(result)
        except Expected as error:
            quoted = MASK if is_secret(self.name) else shown(value)
            end = "" if str(error).endswith((".", "?")) else "."
            raise UserError(f"{self.name} is {quoted}, but it must be {error}{end}") from None
        if self.declaration and self.declaration.when and result is not None and self.declaration.when(result):
            quoted = MASK if is_secret(self.name) else shown(result)
            cure = self.declaration.cure or f"Remove it, or set it to {shown(self.default)}."
            raise UserError(f"{self.name} is {quoted}, which is not supported. {cure}")
        return result

    def fallback(self) -> Any:
        """Return the value that replaces a bad or missing one, so that the other fields can still be checked."""
        return f"<{self.name}>" if self.is_required else self._converted(self.default)

    def is_set(self, value: Any) -> bool:
        """Return whether a value that has been read asks for something other than the default."""
        return bool(value or self.default) and value != self._converted(self.default)

    def _converted(self, value: Any) -> Any:
        if value is None:
            if self.declaration is None or values.allows_none(self.annotation) or self.default is None:
                return None
            # Null selects the default of a switch or a text. For a rate or a size it is an error.
            if not self.is_required and not (self.annotation in (int, float) and self.support is Support.IMPLEMENTED):
                value = self.default
        if self.declaration and self.declaration.read:
            return self.declaration.read(value)
        result = values.convert(value, self.annotation)
        choices = {str(choice): choice for choice in self.metadata.get("choices") or ()}
        if not choices or result is None or isinstance(result, Enum) or result == self.default:
            return result
        if any(item_type(member) for member in members(self.annotation)) and isinstance(result, list):
            return [choose(item, choices) for item in result]
        return result if result in choices.values() else choose(result, choices)


@functools.cache
def describe(cls: type) -> dict[str, Field]:
    """Return the fields that the constructor of a dataclass takes, by name."""
    return {source.name: _describe(cls, source) for source in dataclasses.fields(cls) if source.init}


def by_topic(cls: type) -> list[Field]:
    """Return the same fields grouped by topic, in the order in which they were written."""
    fields = describe(cls)
    names = (name for base in cls.__mro__ for name in inspect.get_annotations(base) if name in fields)
    written = [fields[name] for name in dict.fromkeys(names)]
    topics = [_topic(base) for base in cls.__mro__]
    return sorted(written, key=lambda field: topics.index(field.topic))


def meanings_of(fields: Collection[Field]) -> dict[str, str | None]:
    """Return the `meanings` that `key_suggestion` takes, for these fields and their aliases."""
    implemented = {field.name: field.name for field in fields if field.support is Support.IMPLEMENTED}
    meanings = {field.name: implemented.get(field.name) for field in fields}
    return meanings | {alias: meanings[name] for alias, name in aliases(meanings).items()}


def _describe(cls: type, source: "dataclasses.Field[Any]") -> Field:
    """Describe a field. If a subclass redefines it with another default, it keeps its type, topic and checks."""
    owners = [base for base in cls.__mro__ if _defines(base, source.name)]
    definitions = {owner: vars(owner)["__dataclass_fields__"][source.name] for owner in owners}
    declared = [owner for owner in owners if _KEY in definitions[owner].metadata]
    if declared and declared[0] is not owners[0] and _gives_way(definitions[declared[0]]):
        owners, declared = owners[: owners.index(declared[0])], []
    owner = (declared or owners)[0]
    metadata = {**definitions[owner].metadata, **source.metadata}
    declaration = metadata.pop(_KEY, None)
    annotation = _resolved(definitions[owner].type, owner)
    if metadata.get("nargs", "?") != "?" and not any(map(item_type, members(annotation))):
        annotation = types.GenericAlias(list, annotation)  # written for argparse, where the type is that of an item
    return Field(source.name, annotation, _topic((declared or owners)[-1]), metadata, declaration, source)


def _defines(cls: type, name: str) -> bool:
    """Return whether `cls` itself, and none of its bases, made its field `name`."""
    own = vars(cls).get("__dataclass_fields__", {}).get(name)
    inherited = (getattr(base, "__dataclass_fields__", {}).get(name) for base in cls.__mro__[1:])
    return own is not None and all(own is not other for other in inherited)


def _resolved(annotation: Any, owner: type) -> Any:
    """Return the type behind an annotation that is a string, as under `from __future__ import annotations`."""
    holder = type("Holder", (), {"__annotations__": {"field": annotation}})
    try:
        return typing.get_type_hints(holder, getattr(sys.modules.get(owner.__module__), "__dict__", {}))["field"]
    except NameError:
        return Any


def _topic(cls: type) -> str:
    summary = (cls.__doc__ or "").strip().partition("\n")[0]
    return cls.__name__ if not summary or summary.startswith(f"{cls.__name__}(") else summary.rstrip(".")
