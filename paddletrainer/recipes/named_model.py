"""The base, the adapter and the tokenizer that a command names, before any weights load. Paddle is not needed."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from paddletrainer.data.tokenizer import Tokenizer, has_tokenizer
from paddletrainer.data.tokenizer.templates import read_chat_templates
from paddletrainer.errors import UserError
from paddletrainer.models import AutoConfig, DecoderConfig
from paddletrainer.models.lora import adapter_files
from paddletrainer.models.lora.stored_adapter import Adapter
from paddletrainer.models.weights import hub
from paddletrainer.models.weights.origin import Origin, locate
from paddletrainer.recipes.arguments import LoRAArguments, ModelArguments
from paddletrainer.recipes.new_tokens import NewTokens

_DROPOUTS = ("hidden_dropout_prob", "attention_probs_dropout_prob")
_BALANCING = ("router_aux_loss_coef", "router_aux_loss_per_layer", "router_bias_update_rate")


@dataclass
class NamedModel:
    """The base, the adapter and the tokenizer that the arguments name."""

    source: ModelArguments
    lora: LoRAArguments
    #: Gives the config the head that the command needs, or refuses it.
    with_head: Callable[[DecoderConfig], DecoderConfig] = field(default=DecoderConfig.as_language_model, kw_only=True)

    @cached_property
    def origin(self) -> Origin:
        """The base and its revision, with the adapter in `lora_path` or the one that is named as the model."""
        if self.lora.lora_path:
            if self._names_adapter():
                raise UserError("model_name_or_path and lora_path both name an adapter. Give the base in the first.")
            _resolve(self.lora.lora_path, "lora_path")
        return locate(self.source.model_name_or_path, self.source.revision, self.lora.lora_path)

    def read_config(self, **overrides: Any) -> DecoderConfig:
        """Read the model's config, with the dropout, the balancing of experts and the tokens that the run will have."""
        overrides |= {name: rate for name in _DROPOUTS if (rate := getattr(self.source, name, None)) is not None}
        config = self._balanced(self.with_head(self._base_config(**overrides)))
        rows = max(self._stored_rows(config), max(self._new_ids.values(), default=0) + 1)
        return config.with_vocab_size(rows)

    def read_adapter(self, config: DecoderConfig) -> Adapter | None:
        """Read the stored adapter, if there is one, and check it against the base's config."""
        path = self.origin.adapter_folder(weights=True)
        return adapter_files.read_adapter(path, config) if path else None

    def read_tokenizer(self, chat_template: str | None = None) -> Tokenizer | None:
        """Read the tokenizer that was named, or else the adapter's, or else the model's if it has one."""
        tokenizer = self._base_tokenizer()
        if tokenizer and (self._new_ids or self._new_tokens):  # The ids must be found before a script's object changes.
            self._new_tokens.add_to(tokenizer)
        if tokenizer and chat_template:
            tokenizer.chat_templates = {} if chat_template.lower() == "none" else _templates_at(chat_template)
        return tokenizer

    @cached_property
    def _new_tokens(self) -> NewTokens:
        return NewTokens.of(self.source)

    @cached_property
    def _new_ids(self) -> dict[str, int]:
        if not self._new_tokens:
            return {}
        return self._new_tokens.new_ids(self._base_tokenizer(), self._stored_rows(self._base_config()))

    def _stored_rows(self, config: DecoderConfig) -> int:
        """Return the size of the vocabulary before this run adds to it. An adapter may have changed the base's."""
        with suppress(UserError):  # `read_adapter` reports that, and then the config is known.
            if self._starts_from_adapter_folder() and (path := self.origin.adapter_folder(weights=True)):
                return adapter_files.vocabulary_size(path, config)
        return config.vocab_size

    def _starts_from_adapter_folder(self) -> bool:
        return bool(self.lora.lora_path) or self._names_adapter()

    def _base_config(self, **overrides: Any) -> DecoderConfig:
        if self.lora.lora_path:
            return self.origin.read_config(**overrides)
        return AutoConfig.from_pretrained(self.source.model_name_or_path, self.source.revision, **overrides)

    def _base_tokenizer(self) -> Tokenizer | None:
        source, revision = self.source, None
        if name := source.tokenizer_name_or_path:
            if name == source.model_name_or_path and not hub.is_folder(name):
                revision = source.revision or (None if self._names_adapter() else self.origin.revision)
            path: Path | None = _resolve(name, "tokenizer_name_or_path", revision)
        else:
            path = next(iter(self._tokenizer_folders()), None)
        return Tokenizer.from_pretrained(path) if path else None

    def _balanced(self, config: DecoderConfig) -> DecoderConfig:
        asked = {name: value for name in _BALANCING if (value := getattr(self.source, name)) is not None}
        if not config.mixture and (name := next(filter(asked.get, asked), None)):
            raise UserError(f"{name} is {asked[name]}, but {config.name_or_path} has no experts to balance. Remove it.")
        if "router_aux_loss_coef" in asked:
            asked["use_router_aux_loss"] = asked["router_aux_loss_coef"] > 0
        return config.replace(**asked) if asked and config.mixture else config

    def _tokenizer_folders(self) -> list[Path]:
        """An adapter is saved with the tokenizer and the template of its training, so it comes before its base."""
        paths = self.origin.adapter_folder(), self.origin.base_folder()
        return [path for path in paths if path and has_tokenizer(path)]

    def _names_adapter(self) -> bool:
        path = hub.resolve(self.source.model_name_or_path, weights=False, revision=self.source.revision)
        return adapter_files.base_of(path) is not None


def _resolve(name_or_folder: str, field: str, revision: str | None = None) -> Path:
    """Find the folder. An error names `field`, where the hub's own message would name the model's flag."""
    try:
        return hub.resolve(name_or_folder, weights=False, revision=revision)
    except UserError as error:
        raise UserError(str(error).replace("model_name_or_path", field)) from None


def _templates_at(path: str) -> dict[str, str]:
    place = Path(path).expanduser()
    if place.exists() and (templates := read_chat_templates(place)):
        return templates
    raise UserError(
        f"chat_template is {path!r}, where there is no template. "
        "Give a .jinja or .json file, the folder of a chat model, or the word none."
    )
