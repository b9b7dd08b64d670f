"""Describes public entries as plain data, and finds what a released description has that today's product lacks."""

import dataclasses
import enum
import inspect
import sys
from pathlib import Path

import yaml

from tests.compat.surface.entries import PADDLENLP_MEMBERS, Reached, Words

FILE = Path(__file__).with_name("released.yaml")
HEADER = """\
# The public surface of all releases. Do not edit it: `python -m tests.compat.surface` adds to it.
# In a signature, `name=` has a default. In a command, a number is the position of an argument, `--flag` may stand
# alone, `--flag=` takes any value, `--flag=word` takes that word, and `--flag+` takes several values.
"""
ALIAS = "same as "
ATTRIBUTE, READ_ONLY = "attribute", "read-only attribute"


def read_released(file=FILE):
    return yaml.load(file.read_text(encoding="utf-8"), getattr(yaml, "CSafeLoader", yaml.SafeLoader))


def add_release(entries, file=FILE):
    """Add `entries` to the file. If they lack something that it holds, return those losses and leave it as it is."""
    released = read_released(file) if file.exists() else {}
    if found := losses(released, entries):
        return found
    first_paths = {}
    for path in [*released, *entries]:
        entry = entries[path]
        is_definition = inspect.isclass(value := getattr(entry, "value", None)) or inspect.isfunction(value)
        first_path = first_paths.setdefault(value, path) if is_definition else path
        if first_path == path:
            released[path] = _merged(released.get(path), _describe(entry, entries))
        else:
            released.setdefault(path, ALIAS + first_path)
    file.write_text(HEADER + yaml.dump(released, Dumper=_Dumper, sort_keys=False, width=116), encoding="utf-8")
    return []


def losses(released, entries):
    """One sentence for each thing of `released` on which a program could rely, and which `entries` do not offer."""
    return [f"{path}: {loss}" for path, held in released.items() for loss in _losses(held, entries.get(path), entries)]


class _Dumper(yaml.SafeDumper):
    def represent_sequence(self, tag, sequence, flow_style=None):
        return super().represent_sequence(tag, sequence, flow_style=True)


def _merged(held, described):
    """Keeps what a description no longer lists but the product still offers, such as a method that is now inherited."""
    if isinstance(held, dict):
        return held | {key: _merged(held.get(key), value) for key, value in described.items()}
    if isinstance(held, list):
        return [*described, *(word for word in held if word not in described)]
    return described


# Describing


def _describe(entry, entries):
    if isinstance(entry, Words):
        return entry.words
    if isinstance(entry, Reached):
        return {"members": _members(type(entry.instance), entry.instance, entry.members.split())}
    if inspect.isclass(entry.value):
        return _describe_class(entry.value, entry.instance, entries)
    return _signature(entry.value) if callable(entry.value) else ATTRIBUTE


def _describe_class(cls, instance, entries):
    exported = [getattr(entry, "value", None) for entry in entries.values()]
    bases = [base for base in cls.__mro__[1:-1] if any(base is each for each in exported) or _is_of_a_library(base)]
    description = {"bases": [base.__name__ for base in bases], "fields": _fields(cls)}
    if issubclass(cls, enum.Enum):
        return {"bases": description["bases"], "values": _values(cls)}
    if not issubclass(cls, BaseException):
        description["signature"] = _constructor(cls, bases)
    names = {name for base in cls.__mro__ if _is_ours(base) for name in vars(base)}
    names |= getattr(instance, "__dict__", {}).keys()
    public = {name for name in names if not name.startswith("_") or name in PADDLENLP_MEMBERS}
    description["members"] = _members(cls, instance, sorted(public - set(description["fields"])))
    return {key: value for key, value in description.items() if value}


def _is_ours(cls):
    return cls.__module__.partition(".")[0] == "paddletrainer"


def _is_of_a_library(cls):
    """A class that the product makes at run time may name a library's module, but is not found there."""
    is_importable = getattr(sys.modules[cls.__module__], cls.__name__, None) is cls
    return is_importable and not _is_ours(cls) and not cls.__name__.startswith("_")


def _fields(cls):
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    return list(getattr(cls, "_fields", ()))


def _values(cls):
    return [f"{name}={member.value}" for name, member in cls.__members__.items()]


def _constructor(cls, bases):
    """A dataclass's own fields are held as keywords if its base is public, since new fields of that base move them."""
    signature = inspect.signature(cls)
    fields = [field for base in bases if dataclasses.is_dataclass(base) for field in dataclasses.fields(base)]
    inherited = {field.name for field in fields if not field.kw_only}
    parameters = [
        each.replace(kind=each.KEYWORD_ONLY) if inherited and each.name not in inherited else each
        for each in signature.parameters.values()
    ]
    return _signature_text(sorted(parameters, key=lambda each: each.kind))


def _members(cls, instance, names):
    return {name: member for name in names if (member := _member(cls, instance, name))}


def _member(cls, instance, name):
    """A method's signature, the kind of an attribute, or None if there is no such member."""
    member = inspect.getattr_static(cls, name, None)
    if isinstance(member, property):
        return ATTRIBUTE if member.fset else READ_ONLY
    if inspect.isfunction(member) or isinstance(member, staticmethod | classmethod):
        return _signature(getattr(cls, name))
    return ATTRIBUTE if hasattr(cls, name) or name in _fields(cls) or hasattr(instance, name) else None


def _signature(function):
    return _signature_text(inspect.signature(function).parameters.values())


def _signature_text(parameters):
    bare = [
        each.replace(annotation=each.empty, default=each.empty if each.default is each.empty else ...)
        for each in parameters
    ]
    return str(inspect.Signature(bare)).replace("=Ellipsis", "=")


# Comparing


def _losses(held, entry, entries):
    if entry is None:
        yield "it is gone"
    elif isinstance(entry, Words):
        # A flag that took certain words may come to take any value.
        any_value = {word for word in entry.words if word.endswith("=")}
        lost = (word for word in held if word not in entry.words)
        yield from (f"{word} is gone" for word in lost if "".join(word.partition("=")[:2]) not in any_value)
    elif isinstance(entry, Reached):
        yield from _member_losses(held["members"], type(entry.instance), entry.instance)
    elif isinstance(held, dict):
        yield from _class_losses(held, entry) if inspect.isclass(entry.value) else ["it is no longer a class"]
    elif held.startswith(ALIAS):
        if entry.value is not getattr(entries.get(held.removeprefix(ALIAS)), "value", entry.value):
            yield f"it is no longer the {held}"
    elif held != ATTRIBUTE:
        yield from _signature_losses(held, _signature(entry.value) if callable(entry.value) else ATTRIBUTE)


def _class_losses(held, entry):
    cls = entry.value
    bases, fields = [base.__name__ for base in cls.__mro__], _fields(cls)
    yield from (f"it no longer derives from {base}" for base in held.get("bases", []) if base not in bases)
    yield from (f"the member {value} is gone" for value in held.get("values", []) if value not in _values(cls))
    held_fields = held.get("fields", [])
    yield from (f"the field {name} is gone" for name in held_fields if name not in fields)
    if [name for name in held_fields if name in fields] != [name for name in fields if name in held_fields]:
        yield "its fields have another order"
    if issubclass(cls, tuple) and len(fields) > len(held_fields):
        yield "it has more items, so it can no longer be unpacked as before"
    if "signature" in held:
        yield from _signature_losses(held["signature"], _signature(cls))
    yield from _member_losses(held.get("members", {}), cls, entry.instance)


def _member_losses(members, cls, instance):
    for name, held in members.items():
        member = _member(cls, instance, name)
        if member is None:
            yield f"{name} is gone"
        elif held.startswith("("):
            yield from (f"in {name}, {loss}" for loss in _signature_losses(held, member))
        elif member.startswith("(") or (held, member) == (ATTRIBUTE, READ_ONLY):
            yield f"{name} has changed from {held} to {member}"


@dataclasses.dataclass
class _Parameter:
    position: int | None
    takes_keyword: bool
    has_default: bool


def _parse(signature):
    """The parameters by name. `*args` and `**kwargs` are under "*" and "**", as their names do not matter."""
    words = [word for word in signature[1:-1].split(", ") if word]
    parameters, by_position = {}, True
    for word in words:
        if word == "/":
            for parameter in parameters.values():
                parameter.takes_keyword = False
        elif word.startswith("*"):
            by_position = False
            if word != "*":
                parameters["*" * word.count("*")] = _Parameter(None, False, True)
        else:
            parameters[word.rstrip("=")] = _Parameter(len(parameters) if by_position else None, True, "=" in word)
    return parameters


def _signature_losses(held, current):
    if not current.startswith("("):
        yield "it can no longer be called"
        return
    before, now = _parse(held), _parse(current)
    for name, old in before.items():
        if (new := now.get(name)) is None:
            yield f"the parameter {name} is gone"
        elif old.position not in (None, new.position):
            yield f"the parameter {name} is no longer at position {old.position}"
        elif old.takes_keyword and not new.takes_keyword:
            yield f"the parameter {name} can no longer be given by name"
        elif old.has_default and not new.has_default:
            yield f"the parameter {name} has lost its default"
    for name, new in now.items():
        if name not in before and not new.has_default:
            yield f"the new parameter {name} has no default"
