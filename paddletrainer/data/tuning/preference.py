"""Rows for preference training: a prompt with a chosen and a rejected answer."""

import math
import reprlib
from dataclasses import dataclass
from typing import Any

from paddletrainer.data.chat import Message
from paddletrainer.data.records import Record
from paddletrainer.data.tokenizer import Tokenizer
from paddletrainer.data.tuning.example import Dropped, Example
from paddletrainer.data.tuning.formatting import Formatted, format_fitting, is_trained
from paddletrainer.data.tuning.shapes import CONTEXT_COLUMNS, Conversation, alternating, has, read_messages

_RANKED = ("src", "tgt", "response", "sort")
_NAMED = (("messages", "chosen_response", "rejected_response"), ("prompt", "chosen", "rejected"))


@dataclass(frozen=True)
class PreferenceEncoder:
    """Makes two samples of a row, the chosen and then the rejected, in which the whole last answer is labelled."""

    tokenizer: Tokenizer
    max_seq_len: int
    max_prompt_len: int

    columns = (*_RANKED, *_NAMED[0], *_NAMED[1], *CONTEXT_COLUMNS)

    def settings(self) -> list[Any]:
        return ["preference", self.max_seq_len, self.max_prompt_len]

    @staticmethod
    def check(record: Record) -> None:
        _read_pair(record)

    def encode(self, record: Record) -> Example | Dropped:
        conversations = _read_pair(record)
        with record.blamed():
            pair, turns = format_fitting(conversations, self.tokenizer, lambda pair: _size(pair) <= self.max_seq_len)
        is_too_long = _size(pair) > self.max_seq_len
        if is_too_long:
            pair = [side.with_prompt_cut(self.max_prompt_len, self.tokenizer.bos_token_id) for side in pair]
        if not all(side.prompt for side in pair):
            return Dropped("the prompt is empty")
        room = self.max_seq_len - max(len(side.prompt) for side in pair)
        if room < 2:
            return Dropped(
                f"the prompt leaves no room for the answers within max_seq_len ({self.max_seq_len}); "
                f"raise that, or lower max_prompt_len ({self.max_prompt_len}) to cut such prompts"
            )
        limits = _share(room, *(len(side.answer) for side in pair))
        samples = tuple(side.sample(limit, earlier_answers=False) for side, limit in zip(pair, limits, strict=True))
        is_cut = is_too_long or turns < len(conversations[0].turn_starts)
        return Example(samples, min(_size(pair), self.max_seq_len), is_cut)


def _size(pair: list[Formatted]) -> int:
    """The prompt and both answers, which is what `max_seq_len` limits."""
    return max(len(side.prompt) for side in pair) + sum(len(side.answer) for side in pair)


def _share(room: int, chosen: int, rejected: int) -> tuple[int, int]:
    """Shrink the answers in proportion until they fit, leaving each a token."""
    if chosen + rejected <= room:
        return chosen, rejected
    kept = max(1, room * chosen // (chosen + rejected))
    return kept, room - kept


def _read_pair(record: Record) -> list[Conversation]:
    named = next((names for names in _NAMED if has(record, names[1]) or has(record, names[2])), None)
    if named:
        sides = [_named_side(record, named[0], name) for name in named[1:]]
    elif any(name in record.fields for name in _RANKED):
        sides = _ranked_sides(record)
    else:
        raise record.error(
            f"the row's fields are {reprlib.repr(list(record.fields))}, but it needs src, response and sort; "
            "or messages, chosen_response and rejected_response; or prompt, chosen and rejected."
        )
    if not all(side and is_trained(side[-1]) for side in sides):
        raise record.error("a response is empty, or is not the assistant's. Give two answers to compare.")
    if sides[0][:-1] != sides[1][:-1]:
        raise record.error("the two sides differ before their last message. Give both the same prompt.")
    needs_template = bool(named and any(_holds_messages(record, name) for name in named))
    return [Conversation.of(record, side, needs_template) for side in sides]


def _ranked_sides(record: Record) -> list[list[Message]]:
    prompts, earlier = record.texts("src"), record.texts("tgt") if has(record, "tgt") else []
    if len(earlier) != len(prompts) - 1:
        raise record.error(f"'src' has {len(prompts)} turns and 'tgt' has {len(earlier)}. 'tgt' needs one fewer.")
    responses, ranks = [record.as_text(item, "response") for item in record.items("response")], record.items("sort")
    if len(responses) != 2:
        raise record.error(f"'response' must hold two answers, but holds {len(responses)}.")
    are_numbers = all(type(rank) is int or (type(rank) is float and math.isfinite(rank)) for rank in ranks)
    if len(ranks) != 2 or not are_numbers or ranks[0] == ranks[1]:
        raise record.error(f"'sort' is {reprlib.repr(ranks)}. Give two different numbers; the higher one is chosen.")
    best_first = responses if ranks[0] > ranks[1] else responses[::-1]
    return [alternating(prompts, [*earlier, response]) for response in best_first]


def _named_side(record: Record, prompt: str, answer: str) -> list[Message]:
    def messages(name: str, role: str) -> list[Message]:
        if _holds_messages(record, name):
            return read_messages(record, name)
        return [{"role": role, "content": record.text(name)}]

    side = messages(answer, "assistant")
    repeats_the_prompt = bool(side) and side[0]["role"] != "assistant"
    return side if repeats_the_prompt else messages(prompt, "user") + side


def _holds_messages(record: Record, name: str) -> bool:
    return name in record.fields and (name in _NAMED[0] or isinstance(record.fields[name], list))
