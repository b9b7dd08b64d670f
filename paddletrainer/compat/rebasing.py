"""Puts our classes in the place of another library's, in its modules, in scripts and under its subclasses."""

import dataclasses
import importlib
import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import FunctionType, ModuleType, new_class
from typing import Any

from paddletrainer.arguments import TrainingArguments
from paddletrainer.arguments.fields import describe
from paddletrainer.arguments.names import aliases
from paddletrainer.backend import runtime

_SUBMODULES = (
    "argparser",
    "integrations",
    "plugins.timer",
    "trainer",
    "trainer_callback",
    "trainer_seq2seq",
    "trainer_utils",
    "training_args",
    "training_args_seq2seq",
)
# `@dataclass` writes these, and keeps any that a class already has.
_GENERATED = ("__init__", "__repr__", "__eq__", "__hash__", "__match_args__", "__dataclass_fields__", "__doc__")


def take_over(library: ModuleType) -> None:
    """Replace what `library.trainer` defines. The result is the same whether its subclasses exist yet or not."""
    runtime.load_paddle()
    package = f"{library.__name__}.trainer"
    replacements = dict(_counterparts(package))
    for theirs in [each for each in replacements if isinstance(each, type)]:
        _move_subclasses(theirs, replacements, package)
    for module in list(sys.modules.values()):
        names = getattr(module, "__dict__", {})
        for name, value in list(names.items()):
            if issubclass(type(value), type | FunctionType) and value in replacements:
                names[name] = replacements[value]


def _counterparts(package: str) -> Iterator[tuple[Any, Any]]:
    for path in _SUBMODULES:
        try:
            theirs = importlib.import_module(f"{package}.{path}")
        except ModuleNotFoundError as error:
            if not f"{package}.{path}".startswith(str(error.name)):
                raise
            continue
        ours = importlib.import_module(f"paddletrainer.{path}")
        for name in ours.__all__:
            value = vars(theirs).get(name)
            if isinstance(value, type | FunctionType) and value.__module__ == theirs.__name__:
                yield value, getattr(ours, name)


def _move_subclasses(theirs: type, replacements: dict[Any, Any], package: str) -> None:
    subclasses: list[Any] = type.__subclasses__(theirs)
    for subclass in subclasses:
        if subclass.__module__.startswith(f"{package}."):
            continue
        bases = tuple(replacements.get(base, base) for base in subclass.__bases__)
        if issubclass(replacements[theirs], TrainingArguments):
            replacements[subclass] = _redeclared(subclass, bases)
            _move_subclasses(subclass, replacements, package)
        else:
            subclass.__bases__ = bases
            if "_wrap_ref_model" in vars(subclass):  # DPO and KTO put fleet's wrappers around their frozen model.
                subclass._wrap_ref_model = lambda trainer, model: model


def _redeclared(old: Any, bases: tuple[type, ...]) -> type:
    """Make a class of arguments again on other bases. Its fields and its metaclass were fixed when it was made."""
    is_dataclass = "__dataclass_fields__" in vars(old)
    body = {name: value for name, value in vars(old).items() if not (is_dataclass and name in _GENERATED)}
    if is_dataclass:
        # A field that is another name of one of ours would hide that one.
        hidden = aliases(describe(TrainingArguments))
        own = {name: kind for name, kind in inspect.get_annotations(old).items() if name not in hidden}
        body = {name: value for name, value in body.items() if name not in hidden}
        body |= {field.name: field for field in dataclasses.fields(old) if field.name in own} | {"__annotations__": own}
    body["__qualname__"] = old.__qualname__
    new = new_class(old.__name__, bases, exec_body=lambda namespace: namespace.update(body))
    for method in body.values():
        for cell in getattr(method, "__closure__", None) or ():
            with suppress(ValueError):
                if cell.cell_contents is old:  # `super()` finds its class here.
                    cell.cell_contents = new
    return dataclasses.dataclass(new) if is_dataclass else new
