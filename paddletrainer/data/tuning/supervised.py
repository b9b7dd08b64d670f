"""Rows for fine-tuning."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from paddletrainer.data.chat.encoding import Reply
from paddletrainer.data.conversations import COLUMNS, Conversation, Remarks, RowReader, has, read_conversation
from paddletrainer.data.conversations.context import check_size
from paddletrainer.data.conversations.conversation import as_context, is_empty
from paddletrainer.data.conversations.pairs import ANSWER_COLUMNS
from paddletrainer.data.records import Record
from paddletrainer.data.records.memory import RowsInMemory
from paddletrainer.data.tokenizer import Tokenizer
from paddletrainer.data.tuning import tokenized
from paddletrainer.data.tuning.example import Dropped, Example, Sample, join_replies
from paddletrainer.data.tuning.formatting import Formats

TRUNCATION_STRATEGIES = ("oral", "delete", "right", "left")
_UNANSWERED = "the messages after the last trained reply are left out, since no reply learns from them."
_EMPTY_REPLY = "a reply is empty, and is not trained."
_PAIR = "the row is a preference pair. Fine-tuning does not use its rejected or chosen answer, but the recipe dpo does."


@dataclass(frozen=True)
class SupervisedEncoder:
    """Makes the samples of a row, in which the replies are trained. Tokenized rows need no tokenizer."""

    tokenizer: Tokenizer | None
    vocabulary_size: int
    max_length: int
    src_length: int
    autoregressive: bool = False
    encoding: str = "utf-8"
    _: KW_ONLY
    renames: Mapping[str, str] | None = None
    #: Make a sample of each reply, also where several could share one.
    splits_turns: bool = False
    #: Only `oral` knows of turns, prompts and `src_length`. The others take a sample as a row of tokens.
    truncation: str = "oral"
    _unshifted_files: dict[Path | RowsInMemory, bool] = field(default_factory=dict, init=False)

    @property
    def columns(self) -> tuple[str, ...]:
        return (*COLUMNS, *tokenized.COLUMNS, *["text"] * self.autoregressive)

    def settings(self) -> list[Any]:
        lengths = self.max_length, self.src_length
        return ["supervised", self.vocabulary_size, *lengths, self.autoregressive, self.splits_turns, self.truncation]

    def check(self, record: Record) -> Remarks:
        if has(record, "input_ids"):
            tokenized.read_tokens(record, self.vocabulary_size)
            return tokenized.remarks(record)
        return self._read(record)[1]

    def encode(self, record: Record) -> Example | Dropped:
        if has(record, "input_ids"):
            return self._encode_tokens(record)._replace(remarks=tokenized.remarks(record))
        conversation, remarks = self._read(record)
        with record.naming_errors():
            return self._encode_conversation(conversation)._replace(remarks=remarks)

    def _encode_tokens(self, record: Record) -> Example | Dropped:
        row = tokenized.read_tokens(record, self.vocabulary_size)
        is_unshifted = tokenized.is_unshifted(row)
        if is_unshifted is None:
            if record.file not in self._unshifted_files:
                self._unshifted_files[record.file] = tokenized.is_file_unshifted(
                    record.file, self.encoding, self.renames
                )
            is_unshifted = self._unshifted_files[record.file]
        uncut = Sample.shifted(row.input_ids, row.labels) if is_unshifted else row
        if not (sample := self._truncated(uncut, self.max_length)).label_count:
            return self._without_labels(len(uncut.labels) > self.max_length)
        return Example((sample,), len(sample.labels), len(uncut.labels) > self.max_length, is_unshifted)

    def _truncated(self, sample: Sample, length: int) -> Sample:
        if (excess := len(sample.labels) - length) <= 0:
            return sample
        return sample.piece(excess if self.truncation == "left" else 0, 0 if self.truncation == "delete" else length)

    def _without_labels(self, is_too_long: bool) -> Dropped:
        if is_too_long and self.truncation == "delete":
            return Dropped(f"the row is longer than max_length ({self.max_length}), and truncation_strategy is delete")
        return Dropped(f"no label lies within max_length ({self.max_length})")

    def _read(self, record: Record) -> tuple[Conversation, Remarks]:
        """Return the conversation through its last trained reply, checked against the chat template."""
        row = RowReader(record)
        if self.autoregressive:
            check_size(row, text := row.text(row.first(("src", "text")) or "src"))
            conversation = Conversation([{"role": "assistant", "content": text}], template="never")
        else:
            conversation = read_conversation(row)
        if self.tokenizer is None:
            raise record.error(
                "the row is text, and the model has no tokenizer.json. "
                "Set tokenizer_name_or_path, or give rows of input_ids and labels."
            )
        texts = [message["content"] for message in conversation.messages]
        if row.first(ANSWER_COLUMNS):
            row.warn(_PAIR)
        if trained := conversation.trained:
            replies = [message for message in conversation.messages if message["role"] == "assistant"]
            if conversation.messages[-1]["role"] != "assistant":
                row.warn(_UNANSWERED)
            if any(is_empty(reply) and reply.get("weight") != 0 for reply in replies):
                row.warn(_EMPTY_REPLY)
            with record.naming_errors():
                conversation = self._formats.of(conversation).prepare(conversation.through(trained[-1]), row)
        return conversation, row.remarks(COLUMNS, texts)

    def _encode_conversation(self, conversation: Conversation) -> Example | Dropped:
        if not conversation.trained:
            if self.autoregressive:
                return Dropped("the text is empty")
            is_marked = any(message.get("weight") == 0 for message in conversation.messages)
            return Dropped("no reply is marked to be trained" if is_marked else "there is no answer, or an empty one")
        conversation = conversation.through(conversation.trained[-1])
        formatter, by_turns = self._formats.of(conversation), self.truncation == "oral"
        replies, is_cut = (
            self._fit(conversation) if by_turns else (formatter.replies(conversation, conversation.trained), False)
        )
        groups = [[reply] for reply in replies] if self.splits_turns else [replies]
        # An answer that is cut gets no end marker, which would teach the model to stop in mid-sentence.
        kept = (self._truncated(sample, self.max_length - 1) for group in groups for sample in join_replies(group))
        samples = tuple(sample for sample in kept if sample.label_count)
        if not samples and not by_turns:
            return self._without_labels(is_too_long=True)
        if not samples:
            return Dropped(
                f"the row is longer than max_length ({self.max_length}), and its prompt cannot be cut to src_length "
                f"({self.src_length}) with room for an answer. A cut keeps the system text, the tools and the end of "
                "the request, so change these lengths"
            )
        stop_ids = tuple({reply.last_token for reply in replies if formatter.is_stop(reply.last_token)})
        is_cut = is_cut or any(reply.end > self.max_length for reply in replies)
        size = sum(len(sample.labels) for sample in samples)
        example = Example(samples, size, is_cut, stop_ids=stop_ids, stays_together=False)
        return example._replace(split_cause="by split_multi_turn") if self.splits_turns else example

    def _fit(self, original: Conversation) -> tuple[list[Reply], bool]:
        """Return the trained replies whose prompts leave room in `max_length`, and whether anything was cut."""
        conversation, last = self._drop_old_turns(original)
        formatter, earlier = self._formats.of(conversation), conversation.trained[:-1]
        shortened = self._shorten_prompt(conversation, last)
        replies = shortened or [*formatter.replies(conversation, earlier), last]
        if replies[-1].start >= self.max_length:
            # The last reply has no room, as after a long series of tool calls. The earlier ones that fit are trained.
            count = bisect_left(earlier, True, key=lambda index: not self._fits(conversation.through(index)))
            return formatter.replies(conversation, earlier[:count]), True

        fitted, is_cut = [], shortened is not None or conversation is not original
        for index, reply in zip(earlier, replies[:-1], strict=True):
            if reply.end <= self.max_length:
                fitted.append(reply)
            else:  # Its reasoning, which later prompts leave out, makes this reply too long. It is fitted separately.
                messages = [*as_context(conversation.messages[:index]), conversation.messages[index]]
                fitted += self._fit(replace(conversation, messages=messages))[0]
                is_cut = True
        return [*fitted, replies[-1]], is_cut

    def _drop_old_turns(self, conversation: Conversation) -> tuple[Conversation, Reply]:
        """Drop the oldest turns until the rest fits or one is left. Return the rest and its last reply."""
        last, turns = self._last_reply(conversation), len(conversation.turn_starts)
        if last.end <= self.max_length or turns == 1:
            return conversation, last
        count = bisect_left(range(turns), True, 1, turns - 1, key=lambda n: self._fits(conversation.without_turns(n)))
        rest = conversation.without_turns(count)
        return rest, self._last_reply(rest)

    def _shorten_prompt(self, conversation: Conversation, last: Reply) -> list[Reply] | None:
        """Return the replies with the last prompt cut to `src_length`, or None if that is unneeded or impossible."""
        formatter = self._formats.of(conversation)
        # As in PaddleNLP, the prompt of a chat is cut only if the row would not fit otherwise.
        is_chat = len(conversation.turn_starts) > 1 or formatter is not self._formats.plain
        if self.autoregressive or last.start <= self.src_length or (is_chat and last.end <= self.max_length):
            return None
        return formatter.shortened(conversation, conversation.trained[-1], self.src_length)

    def _last_reply(self, conversation: Conversation) -> Reply:
        return self._formats.of(conversation).replies(conversation, [len(conversation.messages) - 1])[0]

    def _fits(self, conversation: Conversation) -> bool:
        return self._last_reply(conversation).end <= self.max_length

    @cached_property
    def _formats(self) -> Formats:
        assert self.tokenizer is not None
        return Formats(self.tokenizer)
