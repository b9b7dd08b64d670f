"""The settings of a model or an adapter, read and checked one at a time."""

import json
import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from paddletrainer.arguments.misspellings import suggestion
from paddletrainer.arguments.values import Bounds, Expected, check_type
from paddletrainer.errors import UserError

_REQUIRED: Any = object()


class SettingsReader:
    """Reads the values of a JSON object and records which were read, so that no setting is ignored silently.

    Null stands for the default. A setting without a default is required.
    """

    def __init__(self, values: Mapping[str, Any], origin: str) -> None:
        self.values = values
        self.origin = origin
        self.known: set[str] = set()

    def get(self, key: str, default: Any = _REQUIRED) -> Any:
        self.known.add(key)
        value = self.values.get(key)
        if value is None and default is _REQUIRED:
            raise UserError(f"{self.origin} lacks the setting {key}. Add it.")
        return default if value is None else value

    def count(self, key: str, default: Any = _REQUIRED, least: int = 1) -> Any:
        return self._checked(key, default, int, Bounds(at_least=least))

    def number(self, key: str, default: Any = _REQUIRED) -> Any:
        return self._checked(key, default, float, Bounds(above=0))

    def amount(self, key: str, default: Any = _REQUIRED) -> Any:
        """Read a number that may also be 0."""
        return self._checked(key, default, float, Bounds(at_least=0))

    def numbers(self, key: str, length: int, item: str) -> tuple[float, ...]:
        values = self.get(key)
        is_list = isinstance(values, list | tuple) and len(values) == length
        if not is_list or not all(type(value) in (int, float) and 0 < value < math.inf for value in values):
            raise self.error(key, f"It must be a list of {length} numbers above 0, one for each {item}.")
        return tuple(values)

    def rate(self, key: str, default: float = 0.0) -> float:
        return float(self._checked(key, default, float, Bounds(at_least=0, below=1)))

    def flag(self, key: str, default: bool = False) -> bool:
        return self._checked(key, default, bool, Bounds())

    def choice(self, key: str, *choices: Any) -> Any:
        """Read a setting that must be one of `choices`. The first choice is the default."""
        value = self.get(key, choices[0])
        if value not in choices:
            raise self.error(key, f"That is not implemented. Use {' or '.join(map(json.dumps, choices))}.")
        return value

    def section(self, key: str) -> "SettingsReader":
        value = self.get(key, {})
        if not isinstance(value, Mapping):
            raise self.error(key, "It must be a JSON object.")
        return SettingsReader(value, f"{key} in {self.origin}")

    def ignore(self, keys: Iterable[str]) -> None:
        """Accept settings that do not affect results."""
        self.known.update(keys)

    def without(self, ignored: Collection[str], fixed: Mapping[str, Any]) -> dict[str, Any]:
        """Return the values without the keys of `ignored` and `fixed`. The latter must have the given values."""
        for key, value in fixed.items():
            self.choice(key, value)
        return {key: value for key, value in self.values.items() if key not in ignored and key not in fixed}

    def unread(self) -> list[str]:
        return [key for key, value in self.values.items() if value is not None and key not in self.known]

    def refuse_the_rest(self) -> None:
        for key in self.unread():
            if not (key.startswith("_") or key.endswith("_version")):
                cure = suggestion(key, sorted(self.known)) or " If it does not affect the model's results, remove it."
                raise self.error(key, f"That setting is not implemented.{cure}")

    def error(self, key: str, problem: str) -> UserError:
        value = json.dumps(self.values.get(key), default=str, ensure_ascii=False)
        return UserError(f"{self.origin} sets {key} to {value:.80}. {problem}")

    def _checked(self, key: str, default: Any, kind: type, bounds: Bounds) -> Any:
        if (value := self.get(key, default)) is not default:
            try:
                check_type(value, kind)
                bounds.check(value)
            except Expected as error:
                raise self.error(key, f"It must be {error}.") from None
        return value
