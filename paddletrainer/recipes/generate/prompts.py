"""Prompts as token ids, formatted as fine-tuning formats them."""

import reprlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from paddletrainer.data.records import Record, data_files, numbered_lines, open_text, read_records
from paddletrainer.data.tokenizer import Tokenizer
from paddletrainer.data.tuning.formatting import format_conversation, format_plainly
from paddletrainer.data.tuning.shapes import COLUMNS, Conversation, has, read_conversation
from paddletrainer.errors import UserError
from paddletrainer.models import DecoderConfig

__all__ = ["Prompt", "Prompter", "file_rows", "typed_rows"]

_COLUMNS = ("prompt", "input_ids", *COLUMNS)


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    fields: dict[str, Any]
    """The row as it was given."""


class _Typed(Record):
    @property
    def place(self) -> str:
        return f"--prompt {self.line}"


def typed_rows(prompts: list[str]) -> Iterator[Record]:
    return (_Typed({"prompt": prompt}, Path(), number) for number, prompt in enumerate(prompts, start=1))


def file_rows(path: str, encoding: str) -> Iterator[Record]:
    """The rows of data files. In a `.txt` file, each line is a prompt."""
    for file in data_files(path, "input_file"):
        if file.name.lower().removesuffix(".gz").endswith(".txt"):
            yield from _lines(file, encoding)
        else:
            yield from read_records([file], _COLUMNS, encoding)


def _lines(file: Path, encoding: str) -> Iterator[Record]:
    with open_text(file, encoding) as stream:
        for number, line in numbered_lines(stream, file):
            if line.strip():
                yield Record({"prompt": line.removesuffix("\n")}, file, number)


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

    def stop_ids(self) -> list[int]:
        """The model's EOS, the tokenizer's, and the token with which the chat template closes a reply."""
        own = self.config.generation.get("eos_token_id", self.config.eos_token_id)
        ids = list(own) if isinstance(own, list) else [own]
        if tokenizer := self.tokenizer:
            ids.append(tokenizer.eos_token_id)
            if tokenizer.chat_template:
                exchange = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
                answer = format_conversation(Conversation(exchange, {}, True), tokenizer).answer
                added = tokenizer.backend.get_added_tokens_decoder()
                ids += [token for token in answer[-2:] if token in added and added[token].special][-1:]
        return [token for token in dict.fromkeys(ids) if token is not None]

    def _encode(self, row: Record) -> list[int]:
        if self.tokenizer is None:
            raise row.error("text needs a tokenizer, and the model's folder has none. Set --tokenizer_name_or_path.")
        conversation = read_conversation(self._answered(row))
        messages = conversation.messages
        messages = messages[:-1] if messages and messages[-1]["role"] == "assistant" else messages
        try:
            if self.tokenizer.chat_template or conversation.needs_template:
                return self.tokenizer.apply_chat_template(messages, True, **conversation.variables)
            if len(messages) == 1 and self.tokenizer.eos_token_id is None:
                return self.tokenizer.encode(messages[0]["content"])
            return format_plainly([*messages, {"role": "assistant", "content": ""}], self.tokenizer).prompt
        except UserError as error:
            raise row.error(str(error)) from None

    def _answered(self, row: Record) -> Record:
        """The row as training would read it. Its last answer, which may be missing, is not used."""
        fields = dict(row.fields)
        if self.system and not has(row, "system"):
            fields["system"] = self.system
        if has(row, "messages") or has(row, "conversations"):
            return replace(row, fields=fields)  # Chat data often repeats its first question as `prompt`.
        if "instruction" in fields:
            fields.setdefault("output", "")
        elif "src" in fields or "prompt" in fields:
            fields["src"] = row.texts("src" if "src" in fields else "prompt")
            fields["tgt"] = [*(row.texts("tgt") if has(row, "tgt") else [])[: len(fields["src"]) - 1], ""]
        else:
            raise row.error(
                f"the row's fields are {reprlib.repr(list(fields))}, but it needs prompt, src, messages, "
                "conversations, instruction or input_ids."
            )
        return replace(row, fields=fields)
