"""Rows for preference training: a prompt with a chosen and a rejected answer."""

from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from paddletrainer.data.chat.encoding import Reply
from paddletrainer.data.conversations import PAIR_COLUMNS, Conversation, Remarks, RowReader, read_pair
from paddletrainer.data.conversations.layouts import REQUESTS
from paddletrainer.data.records import Record
from paddletrainer.data.tokenizer import Tokenizer
from paddletrainer.data.tuning.example import Dropped, Example, Sample, join_replies
from paddletrainer.data.tuning.formatting import Formats
from paddletrainer.errors import UserError

Side = list[Reply]


@dataclass(frozen=True)
class PreferenceEncoder:
    """Makes two samples of a row, the chosen and then the rejected. The replies after the prompt are labelled."""

    tokenizer: Tokenizer
    max_seq_len: int
    max_prompt_len: int

    columns = PAIR_COLUMNS

    def settings(self) -> list[Any]:
        return ["preference", self.max_seq_len, self.max_prompt_len]

    def check(self, record: Record) -> Remarks:
        pair, remarks = self._read(record)
        # Only their tokens show whether several replies make one sample.
        return self.encode(record).remarks if any(len(side.trained) > 1 for side in pair) else remarks

    def encode(self, record: Record) -> Example | Dropped:
        pair, remarks = self._read(record)
        with record.naming_errors():
            return self._encode_pair(pair)._replace(remarks=remarks)

    def _read(self, record: Record) -> tuple[list[Conversation], Remarks]:
        row = RowReader(record)
        pair = read_pair(row)
        if pair[0].messages == pair[1].messages:
            row.warn("the chosen and the rejected answer are the same, so the pair teaches no preference.")
        texts = [message["content"] for message in pair[0].messages]
        with record.naming_errors():
            pair = [self._formats.of(side).prepare(side, row) for side in pair]
        # Both sides get the same prompt, also if only one of them has turned reasoning on.
        variables = pair[0].variables | pair[1].variables
        return [replace(side, variables=variables) for side in pair], row.remarks((*REQUESTS, "history"), texts)

    def _encode_pair(self, uncut: list[Conversation]) -> Example | Dropped:
        if not all(side.trained for side in uncut):
            return Dropped("a response holds nothing but its end marker")
        formatter = self._formats.of(uncut[0])

        def without_turns(count: int) -> list[Conversation]:
            return [side.without_turns(count) for side in uncut]

        def sides_of(pair: list[Conversation]) -> list[Side]:
            return [formatter.replies(side, side.trained) for side in pair]

        def fits(count: int) -> bool:
            return _size(sides_of(without_turns(count))) <= self.max_seq_len

        pair, sides = uncut, sides_of(uncut)
        is_cut = _size(sides) > self.max_seq_len
        if is_cut and (turns := len(uncut[0].through(min(side.trained[0] for side in uncut)).turn_starts)) > 1:
            pair = without_turns(bisect_left(range(turns), True, 1, turns - 1, key=fits))
            sides = sides_of(pair)
        if _size(sides) > self.max_seq_len:
            shortened = [formatter.shortened(side, side.trained[0], self.max_prompt_len) for side in pair]
            sides = [side for side in shortened if side] if all(shortened) else sides
        if not all(side[0].start for side in sides):
            return Dropped("the prompt is empty")
        if (room := self.max_seq_len - max(side[0].start for side in sides)) < 2:
            return Dropped(
                f"the pair is longer than max_seq_len ({self.max_seq_len}), and its prompt cannot be cut to "
                f"max_prompt_len ({self.max_prompt_len}) with room for the answers. A cut keeps the system text, "
                "the tools and the end of the request, so change these lengths"
            )
        limits = _share(room, *map(_answer_length, sides))
        samples = tuple(_sample(side, limit) for side, limit in zip(sides, limits, strict=True))
        stop_ids = tuple({reply.last_token for reply in sides[0] if formatter.is_stop(reply.last_token)})
        return Example(samples, min(_size(sides), self.max_seq_len), is_cut, stop_ids=stop_ids)

    @cached_property
    def _formats(self) -> Formats:
        return Formats(self.tokenizer)


def _answer_length(side: Side) -> int:
    return side[-1].end - side[0].start


def _size(sides: list[Side]) -> int:
    """Return the length of the prompt and both answers, which is what `max_seq_len` limits."""
    return max(side[0].start for side in sides) + sum(map(_answer_length, sides))


def _share(room: int, chosen: int, rejected: int) -> tuple[int, int]:
    """Shrink the answers in proportion until they fit, leaving each a token."""
    if chosen + rejected <= room:
        return chosen, rejected
    kept = max(1, room * chosen // (chosen + rejected))
    return kept, room - kept


def _sample(side: Side, answer_limit: int) -> Sample:
    sample, *others = join_replies(side)
    if others:
        raise UserError(
            "a response has several replies, but the chat template or the tokenizer rewrites the earlier ones in "
            "later prompts, so they cannot be scored as one sequence. Give each side one reply."
        )
    length = side[0].start + answer_limit - 1
    return Sample(sample.input_ids[:length], sample.labels[:length])
