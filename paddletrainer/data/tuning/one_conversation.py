"""Tokenizes one conversation for a script, with the encoder of fine-tuning."""

import functools
import json
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from paddletrainer.data.records.memory import RowsInMemory
from paddletrainer.data.tokenizer import Tokenizer
from paddletrainer.data.tokenizer.batches import checked_count
from paddletrainer.data.tuning.example import Dropped
from paddletrainer.data.tuning.supervised import SupervisedEncoder
from paddletrainer.errors import UserError
from paddletrainer.monitoring.messages import warn_once


def encode_conversation(
    conversation: Sequence[Mapping[str, Any]] | Mapping[str, Any],
    tokenizer: Tokenizer,
    *,
    max_length: int | None = None,
    src_length: int | None = None,
) -> dict[str, list[int]]:
    """Return the `input_ids`, `labels` and `position_ids` on which fine-tuning would train.

    `conversation` is a list of messages, or a row in any layout that a data file may have. The labels are already
    shifted, and are -100 outside the replies. If the chat template rewrites earlier turns, the conversation becomes
    several samples, and `position_ids` starts at 0 for each. Nothing is cut unless there is a `max_length`,
    or a `src_length` for the prompt, which defaults to half of it.
    """
    if not isinstance(tokenizer, Tokenizer):
        raise UserError(f"tokenizer is a {type(tokenizer).__name__}. Give one of paddletrainer.models.AutoTokenizer.")
    limit = checked_count("max_length", max_length) or sys.maxsize
    encoder = _encoder(
        tokenizer, _state_of(tokenizer), limit, checked_count("src_length", src_length) or -(-limit // 2)
    )
    row = conversation if isinstance(conversation, Mapping) else {"messages": conversation}
    (record,) = RowsInMemory([row], "conversation").read(encoder.columns, warn_once)
    example = encoder.encode(record)
    if isinstance(example, Dropped):
        raise UserError(f"The conversation has nothing to train on, since {example.reason}.")
    for warning in example.remarks.warnings:
        warn_once(f"In a conversation, {warning}")
    if unused := example.remarks.unused_fields:
        warn_once(f"A conversation has fields that are not used: {', '.join(unused)}.")
    if example.is_cut:
        warn_once("A conversation is cut, so that it fits max_length and src_length.")
    return {
        "input_ids": [token for sample in example.samples for token in sample.input_ids],
        "labels": [label for sample in example.samples for label in sample.labels],
        "position_ids": [position for sample in example.samples for position in range(len(sample.labels))],
    }


@functools.lru_cache(maxsize=2)
def _encoder(tokenizer: Tokenizer, state: str, max_length: int, src_length: int) -> SupervisedEncoder:
    """An encoder studies the chat template once, which takes far longer than a row. So it is kept for the next call."""
    return SupervisedEncoder(tokenizer, len(tokenizer), max_length, src_length)


def _state_of(tokenizer: Tokenizer) -> str:
    """Describe what a script may change in a tokenizer. Its fingerprint would read the whole vocabulary."""
    added = {number: repr(token) for number, token in tokenizer.backend.get_added_tokens_decoder().items()}
    attributes = {name: value for name, value in vars(tokenizer).items() if isinstance(value, str | bool | None)}
    return json.dumps([added, attributes, tokenizer.chat_templates], sort_keys=True)
