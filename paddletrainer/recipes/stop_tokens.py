"""The tokens at which a generated answer ends."""

from paddletrainer.data.tokenizer import Tokenizer
from paddletrainer.data.tuning.formatting import Formats
from paddletrainer.models import DecoderConfig


def stop_ids(config: DecoderConfig, tokenizer: Tokenizer | None) -> list[int]:
    """Return the model's EOS, the tokenizer's, and the token with which the chat template closes a reply."""
    own = config.generation.get("eos_token_id", config.eos_token_id)
    ids = list(own) if isinstance(own, list) else [own]
    if tokenizer:
        ids.append(tokenizer.eos_token_id)
        if tokenizer.chat_template and (token := Formats(tokenizer).with_template().endings.stop_token):
            ids.append(tokenizer.backend.token_to_id(token))
    return [token for token in dict.fromkeys(ids) if token is not None]
