"""The size of a model that is pretrained."""

from dataclasses import replace
from typing import Any

from paddletrainer.data.tokenizer import Tokenizer
from paddletrainer.errors import UserError
from paddletrainer.models import DecoderConfig
from paddletrainer.recipes.pretrain.arguments import PretrainModelArguments
from paddletrainer.recipes.starting_model import StartingModel

_VOCABULARY_MULTIPLE = 128


def read_config(start: StartingModel, model: PretrainModelArguments) -> DecoderConfig:
    layers = model.num_hidden_layers
    return start.read_config(**{"num_hidden_layers": layers} if layers else {})


def fit(
    config: DecoderConfig, tokenizer: Tokenizer | None, model: PretrainModelArguments, length: int
) -> DecoderConfig:
    """Enlarge a model that starts from random weights, so that it fits the tokenizer and the rows."""
    if model.continue_training:
        if config.rope is None and length > config.max_position_embeddings:
            raise UserError(
                f"max_seq_length is {length}, but the model has learned "
                f"{config.max_position_embeddings} positions. Lower it, or set continue_training to false."
            )
        return config
    changes: dict[str, Any] = {"max_position_embeddings": max(config.max_position_embeddings, length)}
    if tokenizer:
        rounded = -(-len(tokenizer) // _VOCABULARY_MULTIPLE) * _VOCABULARY_MULTIPLE
        changes["vocab_size"] = max(config.vocab_size, rounded)
    if tokenizer and model.tokenizer_name_or_path not in (None, "", model.model_name_or_path):
        changes |= {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id")}
        changes["pad_token_id"], config = None, replace(config, generation={})
    return config.replace(**changes)
