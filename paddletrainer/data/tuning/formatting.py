"""A conversation as tokens, with the chat template or as plain text. Fine-tuning and DPO share it."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from typing import NamedTuple

from paddletrainer.data.chat import Message
from paddletrainer.data.tokenizer import Tokenizer
from paddletrainer.data.tuning.example import IGNORED, Sample
from paddletrainer.data.tuning.shapes import Conversation
from paddletrainer.errors import UserError


class Formatted(NamedTuple):
    """The last answer with its end marker, and all before it. `targets` marks the earlier answers in `prompt`."""

    prompt: list[int]
    targets: list[int]
    answer: list[int]

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.answer)

    def with_prompt_cut(self, limit: int, bos_id: int | None) -> "Formatted":
        """Keep BOS and the prompt's end, which holds the question and the assistant's header."""
        excess = len(self.prompt) - limit
        if excess <= 0:
            return self
        start = int(self.prompt[0] == bos_id and limit > 1)
        prompt, targets = (tokens[:start] + tokens[start + excess :] for tokens in (self.prompt, self.targets))
        return Formatted(prompt, targets, self.answer)

    def sample(self, answer_limit: int, earlier_answers: bool) -> Sample:
        """An answer that is cut gets no EOS, which would teach the model to stop in mid-sentence."""
        answer = self.answer[:answer_limit]
        targets = self.targets if earlier_answers else [IGNORED] * len(self.prompt)
        return Sample.shifted(self.prompt + answer, targets + answer)


def format_fitting(
    conversations: Sequence[Conversation], tokenizer: Tokenizer, fits: Callable[[list[Formatted]], bool]
) -> tuple[list[Formatted], int]:
    """Format conversations of equal turns, less the fewest old turns that make them fit, and count the turns left.

    The last turn is kept even if it does not fit.
    """

    def without(count: int) -> list[Formatted]:
        return [format_conversation(each.without_turns(count), tokenizer) for each in conversations]

    turns, whole = len(conversations[0].turn_starts), without(0)
    if turns == 1 or fits(whole):
        return whole, turns
    dropped = bisect_left(range(turns), True, lo=1, hi=turns - 1, key=lambda count: fits(without(count)))
    return without(dropped), turns - dropped


def format_conversation(conversation: Conversation, tokenizer: Tokenizer) -> Formatted:
    """The conversation must end with a message of the assistant."""
    if tokenizer.chat_template or conversation.needs_template:
        return _with_template(conversation, tokenizer)
    return format_plainly(conversation.messages, tokenizer)


def format_plainly(messages: list[Message], tokenizer: Tokenizer) -> Formatted:
    """Each prompt, its answer and one EOS, with nothing between them."""
    eos = tokenizer.eos_token_id
    if eos is None:
        raise UserError("an answer ends with EOS, and the tokenizer has none. Set eos_token in tokenizer_config.json.")

    def encode(message: Message) -> list[int]:
        ids = tokenizer.encode(message["content"] + "\n" * (message["role"] == "system"), add_special_tokens=False)
        return [*ids, eos] if message["role"] == "assistant" and ids[-1:] != [eos] else ids

    *earlier, answer = map(encode, messages)
    leading = tokenizer.leading_ids
    prompt = [] if earlier and earlier[0][: len(leading)] == leading else list(leading)
    targets = [IGNORED] * len(prompt)
    for message, ids in zip(messages, earlier, strict=False):
        prompt += ids
        targets += ids if message["role"] == "assistant" else [IGNORED] * len(ids)
    return Formatted(prompt, targets, answer)


def _with_template(conversation: Conversation, tokenizer: Tokenizer) -> Formatted:
    """Tokenize the rendered text in one piece, as it will be at inference, and find the replies by their offsets."""
    messages = [_without_eos(message, tokenizer.eos_token) for message in conversation.messages]
    text, replies = tokenizer.chat.render_replies(messages, conversation.variables)
    encoding = tokenizer.backend.encode(text, add_special_tokens=False)
    ids, offsets = encoding.ids, encoding.offsets
    targets = [IGNORED] * len(ids)
    start = stop = len(ids)
    for reply, message in zip(replies, (each for each in messages if each["role"] == "assistant"), strict=True):
        start = bisect_right(offsets, reply.start, key=lambda offset: offset[1])
        stop = bisect_left(offsets, reply.stop, key=lambda offset: offset[0])
        if is_trained(message):
            targets[start:stop] = ids[start:stop]
    return Formatted(ids[:start], targets[:start], ids[start:stop])


def is_trained(message: Message) -> bool:
    """Whether this is an assistant's message that says something and is not excluded by a `weight` of 0."""
    says_something = bool(message["content"].strip() or message.get("tool_calls"))
    return message["role"] == "assistant" and says_something and message.get("weight") != 0


def _without_eos(message: Message, eos: str | None) -> Message:
    """The template closes each reply itself."""
    if message["role"] == "assistant" and eos and message["content"].rstrip().endswith(eos):
        return {**message, "content": message["content"].rstrip().removesuffix(eos)}
    return message
