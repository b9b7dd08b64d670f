"""The tokens at which a generated answer ends."""

from dataclasses import replace

from paddletrainer.data.tokenizer import Tokenizer
from paddletrainer.data.tuning.formatting import Formats
from paddletrainer.models import DecoderConfig


def stop_ids(config: DecoderConfig, tokenizer: Tokenizer | None) -> list[int]:
    """Return the model's EOS, the tokenizer's, and the token with which the chat template closes a reply."""
    ids: list[int | None] = [*config.stop_ids]
    if tokenizer:
        ids.append(tokenizer.eos_token_id)
        if tokenizer.chat_template and (token := Formats(tokenizer).with_template().endings.stop_token):
            ids.append(tokenizer.backend.token_to_id(token))
    return [token for token in dict.fromkeys(ids) if token is not None]


def with_stop_ids(config: DecoderConfig, trained: list[int]) -> DecoderConfig:
    """Add the tokens that end the trained replies to those at which the saved model stops."""
    if new := [token for token in trained if token not in config.stop_ids]:
        return replace(config, generation={**config.generation, "eos_token_id": [*config.stop_ids, *new]})
    return config
