"""The entry points that take a model's name or folder."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paddletrainer.data.tokenizer import Tokenizer
from paddletrainer.jsonfile import read_json
from paddletrainer.models import adapter, families, folder, hub
from paddletrainer.models.config import DecoderConfig
from paddletrainer.models.random_weights import random_weights
from paddletrainer.runtime import load_paddle

if TYPE_CHECKING:
    from paddletrainer.models.causal_lm import CausalLM

__all__ = ["AutoConfig", "AutoModelForCausalLM", "AutoTokenizer"]

NameOrFolder = str | os.PathLike[str]


class AutoConfig:
    @staticmethod
    def from_pretrained(name_or_folder: NameOrFolder, **overrides: Any) -> DecoderConfig:
        """The checked config of a model, or of an adapter's base. `overrides` replace settings of `config.json`."""
        if Path(name_or_folder).suffix == ".json" and Path(name_or_folder).is_file():
            return families.read_config(read_json(Path(name_or_folder)), overrides, os.fspath(name_or_folder))
        name = adapter.base_of(hub.resolve(name_or_folder, weights=False)) or os.fspath(name_or_folder)
        return folder.read_config(hub.resolve(name, weights=False), name, **overrides)

    @staticmethod
    def for_model(model_type: str, **settings: Any) -> DecoderConfig:
        """A config from the settings that its `config.json` would hold."""
        return families.read_config({"model_type": model_type}, settings)


class AutoModelForCausalLM:
    """Builds this process's part of a model. In a job of several, build the training arguments first."""

    @staticmethod
    def from_pretrained(
        name_or_folder: NameOrFolder, dtype: Any = None, config: DecoderConfig | None = None, **config_overrides: Any
    ) -> "CausalLM":
        """A model with stored weights, in evaluation mode. An adapter's folder gives its base, with the adapter on.

        `dtype` is that of the parameters: float32 unless given, however the weights are stored.
        """
        path = hub.resolve(name_or_folder, weights=False)
        base = adapter.base_of(path)
        config = (config or AutoConfig.from_pretrained(name_or_folder)).replace(**config_overrides)
        model = _build(config, folder.read_weights(hub.resolve(base or name_or_folder), config), dtype)
        if base:
            from paddletrainer.models import lora

            lora.load(model, name_or_folder)
        model.eval()
        return model

    @staticmethod
    def from_config(config: DecoderConfig, dtype: Any = None) -> "CausalLM":
        """A model with random weights, which follow Paddle's seed and are the same on every layout."""
        load_paddle()
        from paddletrainer.models.parameters import shared_seed

        return _build(config, random_weights(config, shared_seed()), dtype)


class AutoTokenizer(Tokenizer):
    @classmethod
    def from_pretrained(cls, folder: NameOrFolder) -> "AutoTokenizer":
        """The tokenizer of a model, given by its folder or by its name on the hub."""
        return super().from_pretrained(hub.resolve(folder, weights=False))


def _build(config: DecoderConfig, tensors: Any, dtype: Any) -> "CausalLM":
    load_paddle()
    from paddletrainer.models.causal_lm import CausalLM

    model = CausalLM(config, dtype)
    model.load_weights(tensors)
    return model
