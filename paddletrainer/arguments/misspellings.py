"""Finds the name or value that a user meant. A wrong suggestion is worse than none, so the rules are strict."""

import re
from collections.abc import Iterable, Mapping

from paddletrainer.arguments.names import FOREIGN_CURES, FOREIGN_KEYS

_FILLER = re.compile(r"^(use|enable|with|num|train|training|random)_")
_CAMEL_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])")
_LONGEST_KEY = 100
_SHORTEST_ABBREVIATION = 3


def suggestion(typed: str, known: Iterable[str]) -> str:
    """Return " Did you mean ...?" if `typed` is a misspelling of a known name or value, or else an empty text."""
    return key_suggestion(typed, {name: name for name in known}, foreign_keys={})


def key_suggestion(
    key: str,
    meanings: Mapping[str, str | None],
    prefix: str = "",
    foreign_keys: Mapping[str, Iterable[str]] = FOREIGN_KEYS,
) -> str:
    """Return the `suggestion` for an unknown key, which may also be another tool's name for a setting.

    `meanings` maps every accepted name to the setting to suggest, or to None if that is inert or refused. Such names
    are compared too, so that a misspelling of one is not mistaken for the next nearest name.
    """
    if foreign_keys and key in FOREIGN_CURES:
        return f" {FOREIGN_CURES[key]}"
    offers = {name.lower(): meaning for name, meaning in meanings.items()}
    for name, targets in foreign_keys.items():
        offers[name] = offers.get(name) or next(filter(None, map(meanings.get, targets)), None)
    plain = re.sub(r"[-\s.]+", "_", key[:_LONGEST_KEY].strip()).strip("_")
    typed = plain.lower() if plain.lower() in offers else _CAMEL_HUMP.sub("_", plain).lower()
    exact = (name for name in (typed, _FILLER.sub("", typed)) if name in offers)
    nearest = next(exact, None) or _nearest_misspelling(typed, offers) or _only_completion(typed, meanings)
    offer = offers.get(nearest.lower()) if nearest else None
    return f" Did you mean {prefix}{offer}?" if offer else ""


def _nearest_misspelling(typed: str, names: Iterable[str]) -> str | None:
    near = (name for name in names if _is_misspelling(typed, name))
    return min(near, key=lambda name: _edit_distance(typed, name), default=None)


def _is_misspelling(typed: str, name: str) -> bool:
    """Compare word by word, because names that differ in an entire word mean different things."""
    typed_words, words = typed.split("_"), name.split("_")
    if sorted(typed_words) == sorted(words):
        return True
    if len(typed_words) != len(words):
        joined, name = "".join(typed_words), "".join(words)
        return joined == name or (len(name) >= 8 and _is_typo(joined, name, most_edits=1))
    return all(
        _is_typo(written, word, most_edits=1 if len(word) < 7 else 2)
        or (len(words) > 1 and _abbreviates(written, word))
        for written, word in zip(typed_words, words, strict=True)
    )


def _is_typo(written: str, word: str, most_edits: int) -> bool:
    if written == word:
        return True
    if abs(len(written) - len(word)) > most_edits or _digits(written) != _digits(word):
        return False
    # Short words that start differently are other words: dora and qlora are not lora, and pp is not tp.
    if len(word) < 5 and written[:1] != word[:1] and sorted(written) != sorted(word) and written != word[1:]:
        return False
    return (len(word) > 2 or sorted(written) == sorted(word)) and _edit_distance(written, word) <= most_edits


def _digits(word: str) -> list[str]:
    return sorted(filter(str.isdigit, word))


def _abbreviates(written: str, word: str) -> bool:
    """Return whether one word abbreviates the other, as `grad` abbreviates `gradient`."""
    short, long = sorted((written, word), key=len)
    return len(short) >= _SHORTEST_ABBREVIATION and long.startswith(short) and long.isalpha()


def _only_completion(typed: str, names: Iterable[str]) -> str | None:
    """Return the only name that starts with these words, if they are most of it."""
    longer = [name for name in names if name.startswith(f"{typed}_")]
    return longer[0] if len(longer) == 1 and 2 * len(typed) > len(longer[0]) else None


def _edit_distance(first: str, second: str) -> int:
    """Count the letters that must be added, dropped, replaced or swapped with their neighbour."""
    rows = [list(range(len(second) + 1))]
    for i, letter in enumerate(first, start=1):
        row = [i]
        for j, other in enumerate(second, start=1):
            cost = min(row[-1] + 1, rows[-1][j] + 1, rows[-1][j - 1] + (letter != other))
            is_swap = i > 1 and j > 1 and (first[i - 2], letter) == (other, second[j - 2])
            row.append(min(cost, rows[-2][j - 2] + 1) if is_swap else cost)
        rows.append(row)
    return rows[-1][-1]
