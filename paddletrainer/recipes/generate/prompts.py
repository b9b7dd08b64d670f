"""Prompts as token ids, formatted as fine-tuning formats them."""

import reprlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from paddletrainer.data.conversations import COLUMNS, RowReader, has, read_prompt
from paddletrainer.data.conversations.context import with_context
from paddletrainer.data.conversations.layouts import REQUESTS
from paddletrainer.data.records import Record, data_files, numbered_lines, open_text, read_records
from paddletrainer.data.tokenizer import Tokenizer
from paddletrainer.data.tuning.formatting import Formats
from paddletrainer.models import DecoderConfig
from paddletrainer.monitoring.messages import warn_once

_SYSTEM = ("system", "system_prompt")


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    fields: dict[str, Any]
    """The row as it was given."""


class _TypedPrompt(Record):
    @property
    def place(self) -> str:
        return f"--prompt {self.line}"


def typed_rows(prompts: list[str]) -> Iterator[Record]:
    return (_TypedPrompt({"prompt": prompt}, Path(), number) for number, prompt in enumerate(prompts, start=1))


def file_rows(path: str, encoding: str) -> Iterator[Record]:
    """Yield the rows of data files. In a `.txt` file, each line is a prompt."""
    for file in data_files(path, "input_file"):
        if file.name.lower().removesuffix(".gz").endswith(".txt"):
            with open_text(file, encoding) as stream:
                for number, line in numbered_lines(stream, file):
                    if line.strip():
                        yield Record({"prompt": line.removesuffix("\n")}, file, number)
        else:
            yield from read_records([file], ("input_ids", *COLUMNS), encoding)


@dataclass(frozen=True)
class Prompter:
    """Without a tokenizer, only rows of `input_ids` can be read."""

    config: DecoderConfig
    tokenizer: Tokenizer | None
    system: str | None = None

    def read(self, row: Record) -> Prompt:
        ids = row.items("input_ids") if has(row, "input_ids") else self._encode(row)
        config = self.config
        if not ids:
            raise row.error("the prompt is empty. Give it some text.")
        if not all(type(token) is int and 0 <= token < config.vocab_size for token in ids):
            raise row.error(f"the prompt's ids are {reprlib.repr(ids)}; the model has 0 to {config.vocab_size - 1}.")
        if config.rope is None and len(ids) > config.max_position_embeddings:
            raise row.error(
                f"the prompt has {len(ids)} tokens, and the model {config.max_position_embeddings} positions. Cut it."
            )
        return Prompt(ids, row.fields)

    def _encode(self, record: Record) -> list[int]:
        """Read the row as training would. Its last answer, which may be missing, is not used."""
        if self.tokenizer is None:
            raise record.error("text needs a tokenizer, and the model's folder has none. Set --tokenizer_name_or_path.")
        system = {"system": self.system} if self.system and not any(has(record, name) for name in _SYSTEM) else {}
        row = RowReader(replace(record, fields=record.fields | system))
        if (conversation := read_prompt(row)) is None:
            raise record.error(
                f"the row's fields are {reprlib.repr(list(record.fields))}, but it needs prompt, src, messages, "
                "conversations, instruction or input_ids."
            )
        conversation = with_context(row, conversation)
        if conversation.messages and conversation.messages[-1]["role"] == "assistant":
            conversation = replace(conversation, messages=conversation.messages[:-1])
        texts = [message["content"] for message in conversation.messages]
        for warning in row.remarks((*REQUESTS, "history"), texts).warnings:
            warn_once(f"In a row of {record.file}, {warning}")
        with record.naming_errors():
            return self._formats.of(conversation).prompt(conversation)

    @cached_property
    def _formats(self) -> Formats:
        assert self.tokenizer is not None
        return Formats(self.tokenizer)
