"""What a row of a file becomes."""

from collections.abc import Collection
from typing import Any, NamedTuple, Protocol

from paddletrainer.data.records import Record
from paddletrainer.data.tokenizer import Tokenizer

IGNORED = -100


class Sample(NamedTuple):
    """Tokens that see each other. `labels[i]` is the token after `input_ids[i]`, or `IGNORED`."""

    input_ids: list[int]
    labels: list[int]

    @classmethod
    def shifted(cls, tokens: list[int], targets: list[int]) -> "Sample":
        """From targets that stand at the places of their own tokens."""
        return cls(tokens[:-1], targets[1:])

    @property
    def label_count(self) -> int:
        return len(self.labels) - self.labels.count(IGNORED)


class Example(NamedTuple):
    """The samples of one row, which stay together, and the room that they take in a packed row."""

    samples: tuple[Sample, ...]
    size: int
    is_cut: bool = False
    was_unshifted: bool = False


class Dropped(NamedTuple):
    """A row with nothing to learn. The reason reads on from "dropped, since"."""

    reason: str


class Encoder(Protocol):
    """Turns rows into examples."""

    @property
    def columns(self) -> Collection[str]:
        """The fields that it reads."""

    @property
    def tokenizer(self) -> Tokenizer | None: ...

    def settings(self) -> list[Any]:
        """Everything besides the tokenizer and the files on which the examples depend."""

    def check(self, record: Record) -> None:
        """Raise what `encode` would about the row's fields, without tokenizing."""

    def encode(self, record: Record) -> Example | Dropped: ...
