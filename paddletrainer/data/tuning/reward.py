"""Rows for a reward model: the pairs of preference training, with each side as one finished text."""

import reprlib
from dataclasses import dataclass
from typing import Any

from paddletrainer.data.conversations import PAIR_COLUMNS, Conversation, Remarks, RowReader
from paddletrainer.data.records import Record
from paddletrainer.data.tuning.example import IGNORED, Dropped, Example, Sample
from paddletrainer.data.tuning.preference import PreferenceEncoder

_LARGEST_MARGIN = 1e30  # It must fit in 32 bits.


@dataclass(frozen=True)
class RewardEncoder(PreferenceEncoder):
    """A reward model reads the last token, so a side must end exactly as the texts that it will score later.

    Those are what the chat template writes for a whole conversation, which may go on after the reply's end marker.
    Pairs are cut as for DPO. The labels only mark the answers, for the counts and the example that a run shows.
    """

    columns = (*PAIR_COLUMNS, "margin")

    def settings(self) -> list[Any]:
        return ["reward", *super().settings()]

    def encode(self, record: Record) -> Example | Dropped:
        example = super().encode(record)
        return example if isinstance(example, Dropped) else example._replace(margin=_margin(record))

    def _read(self, record: Record) -> tuple[list[Conversation], Remarks]:
        pair, remarks = super()._read(record)
        _margin(record)  # `check` must report a bad one too.
        return pair, remarks._replace(unused_fields=tuple(name for name in remarks.unused_fields if name != "margin"))

    def _encode_pair(self, uncut: list[Conversation]) -> Example | Dropped:
        example = super()._encode_pair(uncut)
        if isinstance(example, Dropped):
            return example
        sides = zip(example.samples, uncut, strict=True)
        samples = tuple(self._finished(sample, side, example.is_cut) for sample, side in sides)
        return example._replace(samples=samples, stop_ids=())

    def _finished(self, sample: Sample, side: Conversation, is_cut: bool) -> Sample:
        formatter = self._formats.of(side)
        ids = whole = formatter.whole(side.through(side.trained[-1]))
        if is_cut:
            ids, (reply,) = [*sample.input_ids, sample.labels[-1]], formatter.replies(side, side.trained[-1:])
            answer = reply.ids[reply.start : reply.end]
            if ids[-len(answer) :] == answer and whole[: reply.end] == reply.ids[: reply.end]:
                ids += whole[reply.end :]  # Only the prompt was cut, so the side keeps its ending.
        ids = ids[: self.max_seq_len]
        start = next(place for place, label in enumerate(sample.labels) if label != IGNORED)
        return Sample(ids, [IGNORED if place < start else token for place, token in enumerate([*ids[1:], IGNORED])])


def _margin(record: Record) -> float:
    row = RowReader(record)
    margin = row.parsed("margin") if row.has("margin") else 0
    if type(margin) not in (int, float) or not abs(margin) < _LARGEST_MARGIN:
        raise row.error(f"'margin' is {reprlib.repr(margin)}. Give a number, such as 0.5, or leave it out.")
    return float(margin)
