"""A metric of the user's own: a function that is given in Python, or named in a config."""

import importlib
import importlib.util
import inspect
import numbers
import reprlib
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from paddletrainer.errors import UserError


class OwnMetric:
    """Calls `function(predictions, references)` with lists of texts, and with `prompts=` if it has that parameter."""

    def __init__(self, given: str | Callable[..., Any]) -> None:
        self._function = _find(given) if isinstance(given, str) else given
        self.name = given.rpartition(":")[2] if isinstance(given, str) else name_of(given)
        signature = inspect.signature(self._function)
        self._takes_prompts = "prompts" in signature.parameters
        try:
            signature.bind([], [], **self._extras([]))
        except TypeError:
            raise UserError(
                f"generation_metrics has the function {self.name}{signature}. "
                "It must take (predictions, references), and may take prompts after them."
            ) from None

    def __call__(
        self, predictions: Sequence[str], references: Sequence[str], prompts: Sequence[str]
    ) -> dict[str, float]:
        return as_scores(self._function(list(predictions), list(references), **self._extras(prompts)), self.name)

    def _extras(self, prompts: Sequence[str]) -> dict[str, list[str]]:
        return {"prompts": list(prompts)} if self._takes_prompts else {}


def name_of(function: Callable[..., Any]) -> str:
    """Return a name that is the same in every process. A lambda has none, and is called `score`."""
    function = getattr(function, "func", function)  # as in functools.partial
    name = getattr(function, "__name__", type(function).__name__)
    return name if name.isidentifier() else "score"


def as_scores(result: Any, name: str) -> dict[str, float]:
    """Return what the function `name` has returned as numbers by name. A bare number gets the function's name."""
    scores = result if isinstance(result, Mapping) else {name: result}
    values = [value.item() if hasattr(value, "item") and np.size(value) == 1 else value for value in scores.values()]
    if not all(isinstance(value, numbers.Real) for value in values):
        raise UserError(
            f"The metric function {name} returned {reprlib.repr(result)}. "
            "It must return one number for all answers together, or a dict of such numbers."
        )
    return {str(key): float(value) for key, value in zip(scores, values, strict=True)}


def _find(text: str) -> Callable[..., Any]:
    source, _, name = text.rpartition(":")
    named = f"generation_metrics names {text!r}"
    if source.endswith(".py") and not Path(source).expanduser().is_file():
        raise UserError(f"{named}, but there is no file {source}. A relative path starts at {Path.cwd()}.")
    try:
        module = _run_file(Path(source).expanduser()) if source.endswith(".py") else importlib.import_module(source)
    except Exception as error:
        raise UserError(
            f"{named}, but importing {source!r} failed with {type(error).__name__}: {error}. "
            "Name a file that runs, as file.py:function, or an installed module, as module:function."
        ) from error
    if not callable(function := getattr(module, name, None)):
        raise UserError(f"{named}, but {source} has no function {name!r}. Define it at the top level there.")
    return function


def _run_file(path: Path) -> ModuleType:
    """Import the file under a name that hides no other module. It may import the files beside it."""
    spec = importlib.util.spec_from_file_location(f"generation_metrics_{path.stem}", path)
    assert spec and spec.loader
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.append(folder)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
