"""The tokenized examples that an encoder makes from the rows of a file."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, Protocol

from paddletrainer.data.chat.encoding import Reply
from paddletrainer.data.conversations import Remarks
from paddletrainer.data.records import Record
from paddletrainer.data.tokenizer import Tokenizer

IGNORED = -100


class Sample(NamedTuple):
    """Tokens that see each other. `labels[i]` is the token after `input_ids[i]`, or `IGNORED`."""

    input_ids: list[int]
    labels: list[int]

    @classmethod
    def shifted(cls, tokens: list[int], targets: list[int]) -> "Sample":
        """Build a sample from unshifted targets, which are at the positions of their own tokens."""
        return cls(tokens[:-1], targets[1:])

    def piece(self, start: int, length: int) -> "Sample":
        """Return some of the tokens. The labels are shifted, so pieces that follow each other lose none."""
        return Sample(self.input_ids[start : start + length], self.labels[start : start + length])

    @property
    def label_count(self) -> int:
        return len(self.labels) - self.labels.count(IGNORED)


def join_replies(replies: Sequence[Reply]) -> list[Sample]:
    """Make as few samples as possible. A reply joins the previous one if its prompt continues that one's tokens."""
    runs: list[tuple[Reply, list[int]]] = []
    for reply in replies:
        targets = runs.pop()[1] if runs and reply.continues(runs[-1][0]) else []
        targets += [IGNORED] * (reply.start - len(targets)) + reply.ids[reply.start : reply.end]
        runs.append((reply, targets))
    return [Sample.shifted(last.ids[: last.end], targets) for last, targets in runs]


class Example(NamedTuple):
    """The samples of one row, and the room that they take in a packed row.

    The two samples of a preference pair stay together. Those of a conversation are packed and batched one by one.
    `stop_ids` are the tokens with which the trained replies end.
    """

    samples: tuple[Sample, ...]
    size: int
    is_cut: bool = False
    was_unshifted: bool = False
    stop_ids: tuple[int, ...] = ()
    stays_together: bool = True
    remarks: Remarks = Remarks()
    split_cause: str = "by the chat template"
    #: By how much a reward model should prefer the first sample of a pair.
    margin: float = 0.0

    def parts(self) -> list["Example"]:
        return [self] if self.stays_together else [Example((sample,), len(sample.labels)) for sample in self.samples]


class Dropped(NamedTuple):
    """A row with nothing to learn. The reason completes the sentence "dropped, since ..."."""

    reason: str
    remarks: Remarks = Remarks()


class Encoder(Protocol):
    """Turns rows into examples."""

    @property
    def columns(self) -> Collection[str]:
        """Return the fields that it reads."""

    @property
    def tokenizer(self) -> Tokenizer | None: ...

    def settings(self) -> list[Any]:
        """Return everything besides the tokenizer and the files on which the examples depend."""

    def check(self, record: Record) -> Remarks:
        """Raise and remark what `encode` would about the row's fields, without tokenizing."""

    def encode(self, record: Record) -> Example | Dropped: ...
