"""The base of every dataclass of arguments."""

import dataclasses
import inspect
import json
from abc import ABCMeta
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from paddletrainer.arguments.fields import Field, Support, describe, meanings_of, restore_order
from paddletrainer.arguments.findings import note, note_invalid, note_unused, one_notice, reject
from paddletrainer.arguments.misspellings import key_suggestion
from paddletrainer.arguments.names import aliases
from paddletrainer.arguments.secrets import plain
from paddletrainer.errors import UserError


class _AcceptsAliases(ABCMeta):
    """Each `@dataclass` subclass gets a new `__init__`, so only a metaclass can accept aliases for them all."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        for alias, name in aliases(describe(cls)).items():
            if alias in kwargs:
                value = kwargs.pop(alias)
                if kwargs.setdefault(name, value) != value:
                    reject([f"{alias} is another name of {name}, and they are set to different values. Keep one."])
        if kwargs.keys() - describe(cls).keys():
            cls._refuse_unknown(kwargs)
        with one_notice():
            return super().__call__(*args, **kwargs)

    def __setattr__(cls, name: str, value: Any) -> None:
        # `@dataclass` stores its fields just before it writes `__init__` from them, and offers no other hook.
        if name == "__dataclass_fields__":
            restore_order(cls, value)
        super().__setattr__(name, value)

    def _refuse_unknown(cls, keywords: Iterable[str]) -> None:
        """Name all unknown keywords. Python names only one, and from version 3.13 it may suggest an inert one."""
        taken = cls.__signature__.parameters
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in taken.values()):
            return
        meanings = meanings_of(describe(cls).values())
        problems = [
            f"{cls.__name__}() got an unexpected keyword argument {name!r}.{key_suggestion(name, meanings)}"
            for name in keywords
            if name not in taken
        ]
        if problems:
            raise TypeError("\n".join(problems))

    @property
    def __signature__(cls) -> inspect.Signature:
        signature = inspect.signature(cls.__init__)  # type: ignore[misc]
        return signature.replace(parameters=list(signature.parameters.values())[1:])


@dataclass(repr=False)
class Settings(metaclass=_AcceptsAliases):
    """Converts and checks the declared fields of a dataclass as it is built, and writes them out without secrets."""

    def __post_init__(self) -> None:
        declared = [field for field in describe(type(self)).values() if field.declaration]
        values, problems = read_fields(declared, {field.name: getattr(self, field.name) for field in declared})
        for name, value in values.items():
            setattr(self, name, value)
        self.fill_in()
        reject([*problems, *self.find_problems()])
        unused = (field for field in declared if field.support in (Support.INERT, Support.MEMORY_SAVER))
        note_unused({field.name: field.support for field in unused if field.is_set(getattr(self, field.name))})

    def fill_in(self) -> None:
        """Give values to the fields that follow from others. Doing so again must change nothing."""

    def find_problems(self) -> Iterator[str]:
        """Yield a sentence for each combination of fields that is not allowed."""
        yield from ()

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as plain data, with secrets masked."""
        return {field.name: plain(getattr(self, field.name, None), field.name) for field in dataclasses.fields(self)}

    def to_json_string(self) -> str:
        """Return the fields as a JSON object that the parser reads back, with secrets masked."""
        return json.dumps(self.to_dict(), indent=2)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # `@dataclass` would write a `__repr__` that shows secrets, but it keeps one that the class already has.
        if "__repr__" not in vars(cls):
            cls.__repr__ = cls.__repr__  # type: ignore[method-assign]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in self.to_dict().items())})"


def read_fields(fields: Iterable[Field], given: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Return the converted values and the problems. A field with a problem gets its fallback value."""
    values, problems = {}, []
    for field in fields:
        try:
            if field.name in given:
                values[field.name] = field.read(given[field.name])
            elif field.is_required or field.metadata.get("required"):
                raise UserError(f"{field.name} is required. Give it in the config file, or as --{field.name}.")
            elif field.declaration is None and isinstance(field.source.default, str) and field.choices:
                values[field.name] = field.read(field.default)  # an enum's default is often written as its value
        except UserError as error:
            problems.append(str(error))
            values[field.name] = field.fallback()
            note_invalid(field.name)
            note(missing=[field.name] if field.is_required else [])
    return values, problems
