"""Rows of plain text, for pretraining. Every token is trained, and none is cut off."""

import reprlib
from dataclasses import dataclass
from typing import Any

from paddletrainer.data.conversations import Remarks, RowReader
from paddletrainer.data.conversations.fields import MEDIA_FIELDS
from paddletrainer.data.conversations.messages import read_messages
from paddletrainer.data.records import Record
from paddletrainer.data.tokenizer import Tokenizer
from paddletrainer.data.tuning.example import Dropped, Example, Sample


@dataclass(frozen=True)
class TextEncoder:
    """Makes a sample of each document, or several if it has more than `max_length` tokens.

    `max_length` is None if packing cuts the documents.
    """

    tokenizer: Tokenizer
    eos_id: int
    max_length: int | None

    columns = ("text", "messages", *MEDIA_FIELDS)

    def settings(self) -> list[Any]:
        return ["text", self.eos_id, self.max_length]

    def check(self, record: Record) -> Remarks:
        return _read(record)[1]

    def encode(self, record: Record) -> Example | Dropped:
        texts, remarks = _read(record)
        documents = [sample for text in texts if text.strip() and (sample := self._document(text)).labels]
        if not documents:
            return Dropped("the text is empty", remarks)
        size = sum(len(document.labels) for document in documents)
        length = self.max_length or size
        samples = tuple(each.piece(start, length) for each in documents for start in range(0, len(each.labels), length))
        cause = "at the length limit or between documents"
        return Example(samples, size, stays_together=False, remarks=remarks, split_cause=cause)

    def _document(self, text: str) -> Sample:
        ids, leading = self.tokenizer.encode(text, add_special_tokens=False), self.tokenizer.leading_ids
        ids = ids if ids[: len(leading)] == leading else leading + ids
        ids = ids if ids[-1:] == [self.eos_id] and len(ids) > len(leading) else [*ids, self.eos_id]
        return Sample.shifted(ids, ids)


def _read(record: Record) -> tuple[list[str], Remarks]:
    """Return the row's documents. PaddleFormers' layouts have them in a list, or as the content of a message."""
    row = RowReader(record)
    if row.has("messages") and not row.has("text"):
        messages = read_messages(row, row.items("messages"), "messages")
        if len(messages) > 1 or any(message.get("tool_calls") for message in messages):
            raise row.error("'messages' is a conversation, but pretraining takes plain text. Use the recipe finetune.")
        texts = [record.as_text(message["content"], "messages") for message in messages]
    elif "text" in record.fields:
        texts = row.texts("text")
    elif "text" in record.nulls:
        texts = []
    else:
        raise row.error(
            f"the row's fields are {reprlib.repr(list(record.fields))}, but it needs 'text'. "
            'If its text has another name, set rename_columns, as in {"content": "text"}.'
        )
    return texts, row.remarks(("messages",), texts)
