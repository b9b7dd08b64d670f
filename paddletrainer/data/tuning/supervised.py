"""Rows for fine-tuning."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from paddletrainer.data.records import Record
from paddletrainer.data.tokenizer import Tokenizer
from paddletrainer.data.tuning import shapes, tokenized
from paddletrainer.data.tuning.example import Dropped, Example, Sample
from paddletrainer.data.tuning.formatting import Formatted, format_fitting, format_plainly, is_trained


@dataclass(frozen=True)
class SupervisedEncoder:
    """Makes one sample of a row, in which the answers are trained. Tokenized rows need no tokenizer."""

    tokenizer: Tokenizer | None
    vocabulary_size: int
    max_length: int
    src_length: int
    autoregressive: bool = False
    encoding: str = "utf-8"
    _unshifted_files: dict[Path, bool] = field(default_factory=dict, init=False)

    columns = (*shapes.COLUMNS, *tokenized.COLUMNS)

    def settings(self) -> list[Any]:
        return ["supervised", self.vocabulary_size, self.max_length, self.src_length, self.autoregressive]

    def check(self, record: Record) -> None:
        if shapes.has(record, "input_ids"):
            tokenized.read_tokens(record, self.vocabulary_size)
        elif self.autoregressive:
            record.text("src")
        else:
            shapes.read_conversation(record)

    def encode(self, record: Record) -> Example | Dropped:
        if shapes.has(record, "input_ids"):
            return self._encode_tokens(record)
        if self.autoregressive:
            return self._encode_text(record)
        return self._encode_conversation(record)

    def _encode_tokens(self, record: Record) -> Example | Dropped:
        row = tokenized.read_tokens(record, self.vocabulary_size)
        is_unshifted = tokenized.is_unshifted(row)
        if is_unshifted is None:
            if record.file not in self._unshifted_files:
                self._unshifted_files[record.file] = tokenized.is_file_unshifted(record.file, self.encoding)
            is_unshifted = self._unshifted_files[record.file]
        whole = Sample.shifted(row.input_ids, row.labels) if is_unshifted else row
        sample = Sample(whole.input_ids[: self.max_length], whole.labels[: self.max_length])
        if not sample.label_count:
            return Dropped(f"no label lies within max_length ({self.max_length})")
        return Example((sample,), len(sample.labels), len(whole.labels) > self.max_length, is_unshifted)

    def _encode_text(self, record: Record) -> Example | Dropped:
        text = record.text("src")
        if not text.strip():
            return Dropped("the text is empty")
        formatted = format_plainly([{"role": "assistant", "content": text}], self._needed_tokenizer(record))
        return self._example(formatted, is_cut=False)

    def _encode_conversation(self, record: Record) -> Example | Dropped:
        conversation, tokenizer = shapes.read_conversation(record), self._needed_tokenizer(record)
        trained = [index for index, message in enumerate(conversation.messages) if is_trained(message)]
        if not trained:
            return Dropped("there is no answer, or an empty one")
        conversation = replace(conversation, messages=conversation.messages[: trained[-1] + 1])
        with record.blamed():
            (whole,), turns = format_fitting([conversation], tokenizer, lambda all: all[0].length <= self.max_length)
        # As in PaddleNLP, a chat's prompt is held to src_length only if the row would not fit otherwise.
        is_prompt_limited = whole.length > self.max_length or (turns == 1 and not tokenizer.chat_template)
        formatted = whole.with_prompt_cut(self.src_length, tokenizer.bos_token_id) if is_prompt_limited else whole
        return self._example(formatted, formatted.length < whole.length or turns < len(conversation.turn_starts))

    def _example(self, formatted: Formatted, is_cut: bool) -> Example | Dropped:
        sample = formatted.sample(max(self.max_length - len(formatted.prompt), 0), earlier_answers=True)
        if len(formatted.prompt) >= self.max_length or not sample.label_count:
            return Dropped(
                f"the prompt leaves no room for an answer within max_length ({self.max_length}); "
                f"raise that, or lower src_length ({self.src_length}) to cut such prompts"
            )
        return Example((sample,), len(sample.labels), is_cut or formatted.length > self.max_length)

    def _needed_tokenizer(self, record: Record) -> Tokenizer:
        if self.tokenizer is None:
            raise record.error(
                "the row is text, and the model has no tokenizer.json. "
                "Set tokenizer_name_or_path, or give rows of input_ids and labels."
            )
        return self.tokenizer
