"""The model and the tokenizer of a run, where a script gives them as objects."""

import os
import tempfile
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from paddletrainer.data.tokenizer import Tokenizer
from paddletrainer.errors import UserError
from paddletrainer.io.tensor_maps import LazyTensors
from paddletrainer.models import AutoTokenizer, DecoderConfig
from paddletrainer.models.decoder_model import DecoderModel
from paddletrainer.models.lora.stored_adapter import Adapter
from paddletrainer.models.weights import shapes
from paddletrainer.models.weights.fingerprint import fingerprint
from paddletrainer.monitoring.messages import warn_once
from paddletrainer.recipes.scripting.live_weights import adapter_weights, sampled_weights
from paddletrainer.recipes.starting_model import StartingModel

# The models whose weights are no longer those of their folder.
_changed: "weakref.WeakSet[DecoderModel]" = weakref.WeakSet()


def as_tokenizer(given: Any) -> Tokenizer | None:
    """Return our tokenizer for a name, a folder, or the tokenizer of another library."""
    if given is None or isinstance(given, Tokenizer):
        return given
    if isinstance(given, str | os.PathLike):
        return AutoTokenizer.from_pretrained(given)
    if not hasattr(given, "save_pretrained"):
        raise UserError(f"The tokenizer is a {type(given).__name__}. Give an AutoTokenizer, its name or its folder.")
    with tempfile.TemporaryDirectory(prefix=f"{type(given).__name__}-") as folder:
        given.save_pretrained(folder)
        tokenizer = Tokenizer.from_pretrained(folder)
    for name in ("padding_side", "truncation_side", "model_max_length"):  # PaddleNLP does not save changes to these.
        setattr(tokenizer, name, getattr(given, name, None) or getattr(tokenizer, name))
    return tokenizer


@dataclass
class GivenTokenizer(StartingModel):
    """A model that is loaded by its name, with the script's tokenizer if it has given one."""

    tokenizer: Tokenizer | None

    def _base_tokenizer(self) -> Tokenizer | None:
        return super()._base_tokenizer() if self.tokenizer is None else self.tokenizer


@dataclass
class GivenModel(GivenTokenizer):
    """A model that the script has built, and may have trained or given an adapter since. It is changed in place."""

    model: DecoderModel
    is_object = True

    def __post_init__(self) -> None:
        if problems := list(self._problems()):
            raise UserError("\n".join(problems))
        held = self.model.lora_config
        self._adapter = Adapter(held, adapter_weights(self.model)) if held else None  # It identifies the run's start.

    @property
    def has_stored_adapter(self) -> bool:
        return bool(self.lora.lora_path or self._adapter)

    def read_adapter(self, config: DecoderConfig) -> Adapter | None:
        return super().read_adapter(config) if self.lora.lora_path else self._adapter

    def warnings(self) -> Iterator[str]:
        return iter(())

    def _problems(self) -> Iterator[str]:
        """Yield the settings that only loading could have applied."""
        model, asked, cure = self.model, self.lora, "Remove it, or give the model by its name."
        if not self.loads_weights:
            yield f"continue_training is false, which asks for random weights, but the model is an object. {cure}"
        if self.source.revision not in (None, model.config.revision):
            yield f"revision is {self.source.revision!r}, but the model is loaded already. {cure}"
        if asked.quantization and str(asked.quantization) != str(model.quantization):
            yield f"weight_quantize_algo is {asked.weight_quantize_algo!r}, but the model is loaded already. {cure}"
        if model.lora_config and asked.lora_path:
            yield "lora_path is set, but the model has an adapter already. Remove it, or first call lora.merge(model)."

    def _base_config(self, **overrides: Any) -> DecoderConfig:
        config = self.model.config
        if overrides and config.replace(**overrides) != config:
            raise UserError(_built_already(" and ".join(overrides)))
        return config

    def _balanced(self, config: DecoderConfig) -> DecoderConfig:
        if super()._balanced(config).mixture != config.mixture:
            raise UserError(_built_already("The settings that balance the experts"))
        return config

    def _stored_rows(self, config: DecoderConfig) -> int:
        return super()._stored_rows(config) if self.lora.lora_path else config.vocab_size

    def _tokenizer_folders(self) -> list[Path]:
        return super()._tokenizer_folders() if self.source.model_name_or_path else []

    def _load_base(self, config: DecoderConfig, may_defer: bool) -> Any:
        model = self.model
        model.config = replace(model.config, generation=config.generation)
        if not (model.lora_config or model.quantization):  # Either has kept the base as it was.
            self._identify_weights()
            if self.lora.lora and model in _changed:
                warn_once(
                    f"The model's weights are not those stored in {model.config.name_or_path or 'any folder'}, and "
                    "an adapter is saved without its base. To load the adapter later, you will need these weights: "
                    "save the model first, and train from that folder."
                )
        return model

    def _identify_weights(self) -> None:
        model = self.model
        weights = sampled_weights(model)
        # The folder of a language model has no classifier's head, and an adapter saves its own.
        headless = LazyTensors([name for name in weights if name != shapes.SCORE], weights.__getitem__)
        if model.weights_fingerprint not in (current := fingerprint(weights), fingerprint(headless)):
            model.weights_fingerprint = current
            _changed.add(model)


def _built_already(settings: str) -> str:
    return f"{settings} cannot change a model that is built already. Give the model by its name, or load it with them."
