"""Attaches, loads and merges the LoRA adapters of a whole model."""

import contextlib
import os
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import TypeVar

from paddletrainer.errors import UserError
from paddletrainer.models import vocabulary
from paddletrainer.models.decoder_model import DecoderModel
from paddletrainer.models.layers.base import shared_seed
from paddletrainer.models.layers.experts import GroupedLinear
from paddletrainer.models.layers.parts import Linear
from paddletrainer.models.layers.storage import FloatWeight, fill
from paddletrainer.models.lora.adapter_files import read_adapter
from paddletrainer.models.lora.config import LoRAConfig
from paddletrainer.models.lora.dora import DoRAAdapter
from paddletrainer.models.lora.expert_adapter import ExpertAdapter
from paddletrainer.models.lora.low_rank import LowRankAdapter, LowRankFactors
from paddletrainer.models.lora.modules import FACTORS, check_not_quantized
from paddletrainer.models.lora.saved_weights import SavedWeights
from paddletrainer.models.weights import adapter_labels, hub, shapes
from paddletrainer.monitoring.messages import warn_once

Model = TypeVar("Model", bound=DecoderModel)


def attach(model: Model, config: LoRAConfig | None = None) -> Model:
    """Freeze the model and give it a new adapter, which leaves its results as they are until it is trained."""
    _check_adaptable(model)
    config = _with_new_tokens(config or LoRAConfig(), model)
    sizes = shapes.projection_shapes(model.config)
    if config.pissa and config.r > (most := min(min(sizes[path]) for path in config.targets(model.config))):
        raise UserError(f"The rank is {config.r}, but pissa finds only {most} singular vectors. Use at most {most}.")
    _add_zeros(model, config, config.saved_tensors(model.config))
    seed = shared_seed()
    for linear, adapter in _adapters(model):
        values = adapter.initial_values(linear, seed)
        for name, boxes in linear.boxes.items():
            if boxes[0].name in values:
                fill(getattr(linear, name), boxes, values)
    return model


def load(
    model: Model,
    name_or_folder: str | os.PathLike[str],
    lora_plus_scale: float | None = None,
    *,
    lora_dropout: float | None = None,
) -> Model:
    """Freeze the model and give it a stored adapter, of peft or of PaddleNLP, which can be trained further.

    The model takes the adapter's vocabulary, and a classifier its labels and pad token.
    `lora_plus_scale` and `lora_dropout` replace the stored settings.
    """
    _check_adaptable(model)
    adapter = read_adapter(name_or_folder, model.config)
    adapter.warn_of_other_base(model.quantization)
    config = replace(adapter.config, lora_plus_scale=lora_plus_scale or adapter.config.lora_plus_scale)
    config = config if lora_dropout is None else replace(config, lora_dropout=lora_dropout)
    config, fitted = _with_new_tokens(config, model), adapter.fit(model.config)
    check_not_quantized(adapter.base_tensors, fitted, model.quantization)
    new_ids = [token for token in adapter.new_token_ids if token < fitted.vocab_size]
    if fitted != model.config or new_ids:  # The base becomes the one with which the training began.
        vocabulary.replace_tables(model, fitted, new_ids)
    _add_zeros(model, config, config.saved_tensors(fitted), adapter.base_tensors)
    model.load_weights({name: array for name, array in adapter.tensors.items() if name.endswith(FACTORS)})
    model.saved_weights.load(model, adapter.base_tensors)
    if model.config.classifier:
        model.config = model.config.replace(**adapter_labels.stated(hub.resolve(name_or_folder)))
    model.config = replace(model.config, generation={**model.config.generation, **adapter.generation})
    return model


def merge(model: Model) -> Model:
    """Add the adapter to the weights and remove it. The model is then a plain one, with all weights trainable."""
    if model.lora_config is None:
        raise UserError("The model has no adapter to merge. Give it one with lora.attach or lora.load.")
    if model.quantization:
        raise UserError(
            f"The weights are quantized ({model.quantization}), so most of the adapter would be rounded away in them. "
            "Save the adapter, and merge it into the original weights with export."
        )
    for linear, adapter in _adapters(model):
        if isinstance(linear.storage, FloatWeight) and linear.storage.is_sharded():
            raise UserError("Sharding stage 3 has split the weights. Save the adapter, and merge it with export.")
        adapter.merge(linear)
    model.lora_config, model.saved_weights, model.has_merged_adapter = None, SavedWeights(), True
    if hasattr(model, "originals"):
        del model.originals
    for parameter in model.parameters():
        parameter.stop_gradient = False
    return model


@contextlib.contextmanager
def disabled(model: DecoderModel) -> Iterator[None]:
    """Turn the adapter off inside the block, so that the model is its base. Use this without gradients."""
    enabled = [adapter for _, adapter in _adapters(model) if adapter.is_enabled]
    for adapter in enabled:
        adapter.is_enabled = False
    try:
        with model.saved_weights.disabled(model):
            yield
    finally:
        for adapter in enabled:
            adapter.is_enabled = True


def _adapters(model: DecoderModel) -> list[tuple[Linear | GroupedLinear, LowRankFactors]]:
    adapters = ((layer, getattr(layer, "adapter", None)) for layer in model.sublayers())
    return [(linear, adapter) for linear, adapter in adapters if isinstance(adapter, LowRankFactors)]


def _check_adaptable(model: DecoderModel) -> None:
    if not isinstance(model, DecoderModel):
        raise UserError(f"LoRA needs a model of AutoModelForCausalLM, but this is a {type(model).__name__}.")
    if model.lora_config is not None:
        raise UserError("The model already has an adapter. Merge that one first, with lora.merge.")


def _with_new_tokens(config: LoRAConfig, model: DecoderModel) -> LoRAConfig:
    """The stored base lacks the rows of new tokens, so the adapter trains and holds the tables."""
    return config.with_tables(model.config) if model.has_new_tokens else config


def _add_zeros(model: DecoderModel, config: LoRAConfig, trained: Collection[str], stored: Collection[str] = ()) -> None:
    """Add the factors. The base's tensors in `trained` and in `stored` become part of the adapter."""
    targets, kind = set(config.targets(model.config)), DoRAAdapter if config.use_dora else LowRankAdapter
    check_not_quantized(trained, model.config, model.quantization)
    if model.has_merged_adapter and (base := model.config.name_or_path):
        warn_once(
            f"When this adapter is saved, it names {base} as its base, which lacks the adapter that you have merged. "
            "Save the merged model, and add the new adapter to the model that you load from that folder."
        )
    for parameter in model.parameters():
        parameter.stop_gradient = True
    for layer in model.sublayers():
        if isinstance(layer, Linear) and targets.intersection(layer.spec.paths(layer.path)):
            layer.adapter = kind(layer, config, targets)
        elif isinstance(layer, GroupedLinear) and layer.spec.targeted(layer.path, targets):
            layer.adapter = ExpertAdapter(layer, config, targets)
    model.saved_weights.add(model, [*trained, *stored], trained)
    model.lora_config = config
