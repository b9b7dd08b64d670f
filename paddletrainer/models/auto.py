"""The entry points that take a model's name or folder."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paddletrainer.backend.runtime import load_paddle
from paddletrainer.data.tokenizer import Tokenizer, has_tokenizer
from paddletrainer.errors import UserError
from paddletrainer.io.json_file import read_json
from paddletrainer.models import families
from paddletrainer.models.config import DecoderConfig
from paddletrainer.models.lora import adapter_files
from paddletrainer.models.specs.quantization import Quantization, quantization_of
from paddletrainer.models.weights import adapter_labels, folder, hub, shapes
from paddletrainer.models.weights.fingerprint import fingerprint
from paddletrainer.models.weights.origin import Origin, locate
from paddletrainer.models.weights.random import random_weights
from paddletrainer.monitoring.messages import warn_once

if TYPE_CHECKING:
    from paddletrainer.models.causal_lm import CausalLM
    from paddletrainer.models.classifier import SequenceClassifier

__all__ = ["AutoConfig", "AutoModelForCausalLM", "AutoModelForSequenceClassification", "AutoTokenizer"]

NameOrFolder = str | os.PathLike[str]
# Keywords of transformers' `from_pretrained`, which would be taken for settings of the config.
_LOADING_CURES = {
    "device_map low_cpu_mem_usage": "The training arguments place the model, so remove it.",
    "trust_remote_code": "Code from a model's folder is never run, so remove it.",
    "load_in_4bit load_in_8bit": 'Pass weight_quantize_algo="nf4" or "weight_only_int8".',
    "token use_auth_token": "Run `hf auth login`, or set HF_TOKEN.",
    "cache_dir": "Set HF_HUB_CACHE.",
    "local_files_only": "Set HF_HUB_OFFLINE=1.",
}


class AutoConfig:
    @staticmethod
    def from_pretrained(name_or_folder: NameOrFolder, revision: str | None = None, **overrides: Any) -> DecoderConfig:
        """Read the config of a model, or of an adapter's base. `overrides` replace settings of `config.json`."""
        if Path(name_or_folder).suffix == ".json" and Path(name_or_folder).is_file():
            return families.read_config(read_json(Path(name_or_folder)), overrides, os.fspath(name_or_folder))
        return locate(name_or_folder, revision).read_config(**overrides)

    @staticmethod
    def for_model(model_type: str, **settings: Any) -> DecoderConfig:
        """Make a config from the settings that its `config.json` would hold."""
        return families.read_config({"model_type": model_type}, settings)


class AutoModelForCausalLM:
    """Builds this process's part of a model. In a job of several, build the training arguments first."""

    @staticmethod
    def from_pretrained(
        name_or_folder: NameOrFolder,
        dtype: Any = None,
        config: DecoderConfig | None = None,
        revision: str | None = None,
        *,
        weight_quantize_algo: str | None = None,
        qlora_weight_blocksize: int = 64,
        **config_overrides: Any,
    ) -> "CausalLM":
        """Load a stored model, in evaluation mode. An adapter's folder gives its base, with the adapter on.

        `dtype` is that of the parameters: float32 unless given, however the weights are stored.
        `revision` is a branch, a tag or a commit on the hub. It defaults to the one from which `config` was read.
        `weight_quantize_algo` is "nf4" or "weight_only_int8". It quantizes the projections as they load, for QLoRA.
        """
        quantization = quantization_of(weight_quantize_algo, qlora_weight_blocksize)
        origin = _locate_with(config, name_or_folder, revision)
        _check_loading_keywords(config_overrides)
        config = (config or origin.read_config()).replace(**config_overrides).as_language_model()
        return load_pretrained(origin, config, dtype, quantization=quantization)

    @staticmethod
    def from_config(config: DecoderConfig, dtype: Any = None) -> "CausalLM":
        """Build a model with random weights, which follow Paddle's seed and are the same on every layout."""
        return build_random(config.replace(architectures=None) if config.classifier else config, dtype)


class AutoModelForSequenceClassification:
    """Builds a classifier, a regressor or a reward model, on any layout that `AutoModelForCausalLM` takes."""

    @staticmethod
    def from_pretrained(
        name_or_folder: NameOrFolder,
        dtype: Any = None,
        config: DecoderConfig | None = None,
        revision: str | None = None,
        *,
        ignore_mismatched_sizes: bool = False,
        weight_quantize_algo: str | None = None,
        qlora_weight_blocksize: int = 64,
        **config_overrides: Any,
    ) -> "SequenceClassifier":
        """Load a stored classifier, or put a new head on a stored language model. It is in evaluation mode.

        `config_overrides` may give `num_labels`, `id2label`, `problem_type` and `pad_token_id`. A new head follows
        Paddle's seed. With `ignore_mismatched_sizes`, one also replaces a stored head for another number of labels.
        The other arguments are those of `AutoModelForCausalLM.from_pretrained`.
        """
        quantization = quantization_of(weight_quantize_algo, qlora_weight_blocksize)
        origin = _locate_with(config, name_or_folder, revision)
        _check_loading_keywords(config_overrides)
        stored = origin.read_config()
        config = (config or stored).as_classifier(**config_overrides)
        if stored.classifier and stored.num_labels != config.num_labels:
            problem = f"num_labels is {config.num_labels}, but the head of {name_or_folder} has {stored.num_labels}."
            if adapter_labels.is_classifier(origin.adapter_folder()):
                raise UserError(f"{problem} Leave it out. For a new head, first merge the adapter with export.")
            if not ignore_mismatched_sizes:
                raise UserError(f"{problem} Leave it out, or set ignore_mismatched_sizes=True to train a new head.")
        return load_pretrained(origin, config, dtype, quantization=quantization)

    @staticmethod
    def from_config(config: DecoderConfig, dtype: Any = None, **config_overrides: Any) -> "SequenceClassifier":
        """Build a classifier with random weights, which follow Paddle's seed and are the same on every layout."""
        return build_random(config.as_classifier(**config_overrides), dtype)


class AutoTokenizer(Tokenizer):
    @classmethod
    def from_pretrained(cls, folder: NameOrFolder, revision: str | None = None) -> "AutoTokenizer":
        """Read the tokenizer of a model's folder or hub name. An adapter without a tokenizer gives its base's."""
        path = hub.resolve(folder, weights=False, revision=revision)
        return super().from_pretrained(path if has_tokenizer(path) else locate(folder, revision).base_folder())


def _check_loading_keywords(keywords: Mapping[str, Any]) -> None:
    cures = {name: cure for names, cure in _LOADING_CURES.items() for name in names.split()}
    if foreign := [name for name, value in keywords.items() if name in cures and value is not None]:
        raise UserError("\n".join(f"from_pretrained does not take {name}. {cures[name]}" for name in foreign))
    if keywords.get("torch_dtype") is not None:
        warn_once("torch_dtype does not choose the dtype of the parameters. Pass dtype, which is float32 unless given.")


def _locate_with(config: DecoderConfig | None, name_or_folder: NameOrFolder, revision: str | None) -> Origin:
    """Find the model. Without a `revision`, it is at the one from which `config` was read."""
    if config and not revision and config.name_or_path == os.fspath(name_or_folder):
        revision = config.revision
    origin = locate(name_or_folder, revision)
    if config and not revision and config.name_or_path == origin.base:  # An adapter's base.
        return replace(origin, revision=config.revision or origin.revision)
    return origin


def read_base(origin: Origin, config: DecoderConfig, keeps_tie: bool = False) -> tuple[DecoderConfig, Mapping]:
    """Read the base's weights. A stored head unties them, unless `keeps_tie` is set or the adapter was trained tied."""
    path = origin.base_folder(weights=True)
    if origin.adapter:  # It brings the rows of its new tokens.
        config = config.with_vocab_size(folder.read_config(path).vocab_size)
    if keeps_tie or adapter_files.was_trained_tied(origin.adapter_folder(weights=True)):
        return config, folder.read_weights(path, config)
    return folder.read_model(path, config)


def load_pretrained(
    origin: Origin,
    config: DecoderConfig,
    dtype: Any,
    keeps_tie: bool = False,
    defer: bool = False,
    quantization: Quantization | None = None,
    head_follows: bool = False,
) -> Any:
    """Load the base with its adapter, and with the head that `config` asks for.

    With `defer`, the base's weights are left to the model's `load_deferred`. With `head_follows`, the caller will
    load a classifier's head itself, so a new one is not announced.
    """
    config, weights = read_base(origin, config, keeps_tie)
    if config.name_or_path == origin.base:
        config = replace(config, revision=origin.revision)
    groups = [weights]
    if config.classifier and shapes.SCORE not in weights:
        groups.append(_new_head(config))
        if not (head_follows or adapter_labels.is_classifier(origin.adapter_folder())):
            _announce_new_head(origin, config)
    model = _build(config, groups, dtype, defer, quantization)
    model.weights_fingerprint = fingerprint(weights)
    model.untrained_parts = folder.read_untrained(origin.base_folder(weights=True), config)
    if adapter_folder := origin.adapter_folder(weights=True):
        from paddletrainer.models import lora

        lora.load(model, adapter_folder)
        # The caller may have given it other labels, or other pad and stop ids, than those of the adapter.
        if config.classifier:
            model.config = model.config.replace(**adapter_labels.settings_of(config))
        model.config = replace(model.config, generation=config.generation)
    model.eval()
    return model


def build_random(
    config: DecoderConfig, dtype: Any, defer: bool = False, quantization: Quantization | None = None
) -> Any:
    """Build a model with random weights. With `defer`, they are left to the model's `load_deferred`."""
    paddle = load_paddle()
    from paddletrainer.distributed import topology
    from paddletrainer.models.layers.base import shared_seed
    from paddletrainer.models.weights.shared_drawing import draw_together

    dtype = str(dtype or paddle.get_default_dtype()).removeprefix("paddle.")
    # A rank that draws a weight itself quantizes its float32 values, so the others must get those too.
    groups = draw_together(config, shared_seed(), "float32" if quantization else dtype, topology.current().world)
    return _build(config, groups, dtype, defer, quantization)


def _new_head(config: DecoderConfig) -> Mapping:
    load_paddle()
    from paddletrainer.models.layers.base import shared_seed

    return {shapes.SCORE: random_weights(config, shared_seed())[shapes.SCORE]}


def _announce_new_head(origin: Origin, config: DecoderConfig) -> None:
    stored = origin.read_config().classifier
    dropped = f"head for {stored.count} labels" if stored else "language model head (lm_head)"
    warn_once(
        f"The {dropped} of {origin.base} is not used. The model has a new head in its place ({shapes.SCORE}, with "
        f"num_labels={config.num_labels}), whose scores mean nothing until it is trained."
    )


def _build(
    config: DecoderConfig, groups: Iterable[Mapping], dtype: Any, defer: bool, quantization: Quantization | None
) -> Any:
    load_paddle()
    from paddletrainer.models.causal_lm import CausalLM
    from paddletrainer.models.classifier import SequenceClassifier

    model = (SequenceClassifier if config.classifier else CausalLM)(config, dtype, quantization)
    if defer:
        model.defer(groups)
    else:
        for wholes in groups:
            model.load_weights(wholes)
    return model
