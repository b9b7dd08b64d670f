"""Rows for a reward model: the pairs of preference training, with each side as one finished text."""

from dataclasses import dataclass
from typing import Any

from paddletrainer.data.conversations import Conversation
from paddletrainer.data.tuning.example import IGNORED, Dropped, Example, Sample
from paddletrainer.data.tuning.preference import PreferenceEncoder


@dataclass(frozen=True)
class RewardEncoder(PreferenceEncoder):
    """A reward model reads the last token, so a side must end exactly as the texts that it will score later.

    Those are what the chat template writes for a whole conversation, which may go on after the reply's end marker.
    Pairs are cut as for DPO. The labels only mark the answers, for the counts and the example that a run shows.
    """

    def settings(self) -> list[Any]:
        return ["reward", *super().settings()]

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
