"""Turns a conversation into tokens, with the chat template or as plain text, for training and for generation."""

import json
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate

from paddletrainer.data.chat import Message
from paddletrainer.data.chat.dialect import PROBE_ANSWER, Dialect
from paddletrainer.data.chat.encoding import IncrementalEncoder, Reply
from paddletrainer.data.chat.endings import Endings
from paddletrainer.data.chat.omissions import OmissionCheck
from paddletrainer.data.chat.replies import Transcript
from paddletrainer.data.conversations import Conversation, RowReader
from paddletrainer.data.tokenizer import Tokenizer
from paddletrainer.data.tuning.template_checks import ReasoningSwitch, warn_of_unread_keys
from paddletrainer.errors import UserError

# Many texts that are each cut to fewer tokens than this make a context from which nothing can be learned.
_SHORTEST_OF_SEVERAL = 16
_NO_STOP_TOKEN = (
    "the chat template ends a reply with plain text and not with one of the tokenizer's special tokens, so "
    "generation will not stop there. Use a template that was made for this tokenizer, or end its replies with EOS."
)


class PlainFormat:
    """Joins each prompt, its answer and one EOS, with nothing between them."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def prepare(self, conversation: Conversation, row: RowReader) -> Conversation:
        if self._tokenizer.eos_token_id is None:
            raise UserError(
                "an answer ends with EOS, and the tokenizer has none. Set eos_token in tokenizer_config.json."
            )
        row.warn(
            *(f"the variable {name!r} is not used, since there is no template." for name in conversation.variables)
        )
        return conversation

    def prompt(self, conversation: Conversation) -> list[int]:
        """Return the ids that lead to the next reply."""
        return self._joined([self._encode(message) for message in conversation.messages])

    def whole(self, conversation: Conversation) -> list[int]:
        """Return the ids of a conversation that ends with a reply. Each prompt and its answer are encoded as one."""
        pieces, text = [], ""
        for message in conversation.messages:
            text += message["content"] + "\n" * (message["role"] == "system")
            if message["role"] == "assistant":
                pieces.append(self._encode(message | {"content": text}))
                text = ""
        return self._joined(pieces)

    def replies(self, conversation: Conversation, indices: Sequence[int]) -> list[Reply]:
        pieces = [self._encode(message) for message in conversation.messages[: max(indices, default=-1) + 1]]
        ids = self._joined(pieces)
        starts = list(accumulate(map(len, pieces), initial=len(ids) - sum(map(len, pieces))))
        return [Reply(ids, starts[index], starts[index + 1]) for index in indices]

    def shortened(self, conversation: Conversation, index: int, limit: int) -> list[Reply] | None:
        """See `TemplateFormat.shortened`."""
        replies = self.replies(conversation, conversation.trained)
        ids, length, _ = replies[conversation.trained.index(index)]
        excess = max(length - limit, 0)
        kept = length - len(self._encode(conversation.messages[index - 1]))
        kept = max(kept, int(ids[:1] == [self._tokenizer.bos_token_id]))
        if excess and kept + excess >= length:
            return None
        ids = ids[:kept] + ids[kept + excess :]
        return [Reply(ids, start - excess, end - excess) for _, start, end in replies]

    def is_stop(self, token: int) -> bool:
        return token == self._tokenizer.eos_token_id

    def _encode(self, message: Message) -> list[int]:
        text = message["content"] + "\n" * (message["role"] == "system")
        ids, eos = self._tokenizer.encode(text, add_special_tokens=False), self._tokenizer.eos_token_id
        return [*ids, eos] if message["role"] == "assistant" and eos is not None and ids[-1:] != [eos] else ids

    def _joined(self, pieces: list[list[int]]) -> list[int]:
        leading = self._tokenizer.leading_ids
        ids = [] if pieces and pieces[0][: len(leading)] == leading else list(leading)
        for piece in pieces:
            ids += piece
        return ids


class TemplateFormat:
    """Puts each reply after the prompt that the chat template writes for it at inference."""

    def __init__(self, tokenizer: Tokenizer, has_tools: bool) -> None:
        self._tokenizer, self._dialect = tokenizer, Dialect(tokenizer.chat_for(has_tools), has_tools)
        self._omissions = OmissionCheck(self._dialect)
        added = tokenizer.backend.get_added_tokens_decoder()
        self._added_tokens = {number: token.content for number, token in added.items() if token.content.strip()}
        self._encoder = IncrementalEncoder(tokenizer.backend, self._added_tokens)
        self._reasoning = ReasoningSwitch(self._dialect)

    @cached_property
    def endings(self) -> Endings:
        return Endings(self._dialect)

    def prepare(self, conversation: Conversation, row: RowReader) -> Conversation:
        """Check that the template writes all of the conversation, and return it ready to be formatted."""
        conversation = replace(conversation, messages=[self._without_end(each) for each in conversation.messages])
        if not self._tokenizer.trains_reasoning:
            conversation = self._reasoning.turn_off(conversation, row)
        if not self.endings.stop_token:
            row.warn(_NO_STOP_TOKEN)
        row.warn(*self._omissions.run(conversation.messages, conversation.variables))
        warn_of_unread_keys(self._dialect.template, conversation, row)
        return self._reasoning.apply(conversation, row)

    def prompt(self, conversation: Conversation) -> list[int]:
        """Return the ids that lead to the next reply."""
        self._omissions.run([*conversation.messages, PROBE_ANSWER], conversation.variables)
        text = self._dialect.template.render(self._dialect.adapt(conversation.messages), conversation.variables, True)
        return self._tokenizer.encode(text, add_special_tokens=False)

    def whole(self, conversation: Conversation) -> list[int]:
        """Return the ids of all that the template writes for a finished conversation."""
        text = self._dialect.template.render(self._dialect.adapt(conversation.messages), conversation.variables, False)
        return self._tokenizer.encode(text, add_special_tokens=False)

    def replies(self, conversation: Conversation, indices: Sequence[int]) -> list[Reply]:
        messages, variables = conversation.messages, conversation.variables
        transcript = Transcript(self._dialect, self.endings, messages, self._dialect.adapt(messages), variables)
        return [self._encoder.encode_reply(*text) for text in transcript.replies(indices)]

    def shortened(self, conversation: Conversation, index: int, limit: int) -> list[Reply] | None:
        """Return the trained replies, once the prompt of the reply at `index` has been cut to `limit` tokens.

        The longest requests and tool results lose their start, down to a common length, and all else stays.
        Return None if that is not enough.
        """
        earlier = enumerate(conversation.messages[:index])
        texts = {place: _as_text(each["content"]) for place, each in earlier if each["role"] in ("user", "tool")}
        encode = self._tokenizer.backend.encode
        offsets = {place: encode(text, add_special_tokens=False).offsets for place, text in texts.items()}
        lengths, dropped = [len(each) for each in offsets.values()], 0
        while (excess := self.replies(conversation, [index])[0].start - limit) > 0:
            dropped += excess
            kept = _common_length(lengths, dropped)
            ends = {place: texts[place][each[-kept][0] :] for place, each in offsets.items() if len(each) > kept}
            if not kept or not all(map(str.strip, ends.values())) or (len(ends) > 1 and kept < _SHORTEST_OF_SEVERAL):
                return None
            conversation = conversation.with_contents(ends)
        return self.replies(conversation, conversation.trained)

    def is_stop(self, token: int) -> bool:
        """Return whether generation can stop at this last token of a reply."""
        return token in self._added_tokens or token == self._tokenizer.eos_token_id

    def _without_end(self, message: Message) -> Message:
        """Remove an end token from a reply's text, because the template closes each reply itself."""
        for token in (self._tokenizer.eos_token, self.endings.stop_token):
            if message["role"] == "assistant" and token and message["content"].rstrip().endswith(token):
                message = message | {"content": message["content"].rstrip().removesuffix(token)}
        return message


def _as_text(content: object) -> str:
    return content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)


def _common_length(lengths: Sequence[int], dropped: int) -> int:
    """Return the greatest length to which texts can be cut so that they lose `dropped` tokens, or else 0."""
    tried = range(1, max(lengths, default=0) + 1)
    return bisect_left(tried, True, key=lambda kept: sum(max(length - kept, 0) for length in lengths) < dropped)


class Formats:
    """Chooses the format of each conversation, and keeps what it has learned about the tokenizer's templates."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.plain, self._tokenizer = PlainFormat(tokenizer), tokenizer
        self._templates: dict[bool, TemplateFormat] = {}

    def of(self, conversation: Conversation) -> PlainFormat | TemplateFormat:
        if conversation.template == "needed" or (conversation.template == "optional" and self._tokenizer.chat_template):
            return self.with_template("tools" in conversation.variables)
        return self.plain

    def with_template(self, has_tools: bool = False) -> TemplateFormat:
        if has_tools not in self._templates:
            self._templates[has_tools] = TemplateFormat(self._tokenizer, has_tools)
        return self._templates[has_tools]
