"""Gives a model's token embedding and head another size, on any layout. All ranks must make these calls."""

import operator
from collections.abc import Collection, Iterable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from paddletrainer.errors import UserError
from paddletrainer.models.config import DecoderConfig
from paddletrainer.models.layers.head import Head
from paddletrainer.models.layers.storage import gather, local_shape
from paddletrainer.models.lora import saved_weights
from paddletrainer.models.settings import SettingsReader
from paddletrainer.models.weights import tables

if TYPE_CHECKING:
    from paddletrainer.models.decoder_model import DecoderModel


def resize(model: "DecoderModel", size: int | None, multiple: int | None, new_ids: Iterable[int]) -> None:
    """Do the work of `resize_token_embeddings`. From then on, the tables are part of any adapter of the model."""
    given = SettingsReader({"new_num_tokens": size, "pad_to_multiple_of": multiple}, "resize_token_embeddings")
    step, ids = given.count("pad_to_multiple_of", 1), sorted(map(operator.index, new_ids))
    rows = -(-given.count("new_num_tokens", model.config.vocab_size) // step) * step
    if outside := [token for token in ids if not 0 <= token < rows]:
        raise UserError(f"new_token_ids holds {outside[0]}, but the ids run from 0 to {rows - 1}.")
    if rows != model.config.vocab_size or ids:
        model.has_new_tokens = True
        replace_tables(model, model.config.replace(vocab_size=rows), ids)


def replace_tables(model: "DecoderModel", config: DecoderConfig, new_ids: Collection[int] = ()) -> None:
    """Give the model a config that differs from its own in the size of the tables, or in that they are untied."""
    wholes, dtype = _gathered(model), model.dtype
    unties = model.config.tie_word_embeddings and not config.tie_word_embeddings

    def fitted(weights: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        return tables.fitted(tables.untied(weights) if unties else weights, config, new_ids, dtype)

    _rebuild(model, config)
    model.new_token_ids = {token for token in (*model.new_token_ids, *new_ids) if token < config.vocab_size}
    if model.lora_config:
        names = tables.tables_of(config)
        model.lora_config = model.lora_config.with_tables(config)
        model.saved_weights.add(model, names, trained=names)
        wholes = dict(saved_weights.with_originals(wholes, names))
    if model.deferred_weights is None:
        model.load_weights(fitted(wholes))
    else:
        model.deferred_weights = map(fitted, model.deferred_weights)


def _gathered(model: "DecoderModel") -> dict[str, np.ndarray]:
    """Return the whole tables of this pipeline stage, with the originals that an adapter keeps of them."""
    if model.deferred_weights is not None:
        return {}
    boxes_of = {name: boxes for name, boxes in model.weight_boxes().items() if boxes[0].name.endswith(tables.TABLES)}
    state = model.state_dict()
    held = {boxes: state[name] for name, boxes in boxes_of.items()}
    if any(list(parameter.shape) != local_shape(boxes) for boxes, parameter in held.items()):
        raise UserError("Sharding stage 3 has split the embedding. Change the vocabulary before you build the Trainer.")
    return {boxes[0].name: gather(each, boxes, model.topology.tensor)[boxes[0].name] for boxes, each in held.items()}


def _rebuild(model: "DecoderModel", config: DecoderConfig) -> None:
    """Replace the two layers by ones of zeros, which are frozen if those were."""
    backbone, layers = model.model, []
    model.config, model.spec, backbone.parameter_dtype = config, config.spec(), model.dtype
    backbone.spec = model.spec.held_by(model.topology.layout, model.topology.pipeline.rank)
    if table := backbone.spec.embeddings.get("embed_tokens"):
        old, backbone.embed_tokens = backbone.embed_tokens, backbone.build(table, "model.embed_tokens")
        layers.append((old, backbone.embed_tokens))
    if hasattr(model, "lm_head"):
        old, model.lm_head = model.lm_head, Head(backbone)
        layers.append((old, model.lm_head))
    for old, new in layers:
        new.training, new.weight.stop_gradient = old.training, old.weight.stop_gradient
        if model.deferred_weights is not None:
            new.weight.awaits_values = True
