"""The model families. To add one, write a file in this folder that defines `FAMILY`. See docs/adding-a-family.md."""

import importlib
import pkgutil
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from paddletrainer.errors import UserError
from paddletrainer.models.config import TEXT_SECTION, DecoderConfig
from paddletrainer.models.families.family import (
    PADDLENLP_FIXED,
    PADDLENLP_ONLY,
    TOKEN_IDS,
    Family,
    read_float8_block,
    read_shared_settings,
)
from paddletrainer.models.families.overrides import overridden
from paddletrainer.models.labels import HEAD_SETTINGS, classifier_name, is_classifier, read_labels, with_head_settings
from paddletrainer.models.settings import SettingsReader
from paddletrainer.monitoring.messages import warn_once

_MODULES = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
FAMILIES: dict[str, Family] = {each.FAMILY.model_type: each.FAMILY for each in _MODULES if hasattr(each, "FAMILY")}
_AT_BOTH_LEVELS = TOKEN_IDS, ("tie_word_embeddings",)


def read_config(
    stored: Mapping[str, Any],
    overrides: Mapping[str, Any],
    name_or_path: str = "",
    generation: Mapping[str, Any] | None = None,
) -> DecoderConfig:
    """Check the contents of a `config.json`, with `overrides` in place of its own values."""
    origin = f"The config.json of {name_or_path}" if name_or_path else "The model's config"
    settings = SettingsReader(with_head_settings(stored, overrides), origin)
    overrides = {key: value for key, value in overrides.items() if key not in HEAD_SETTINGS}
    family = next((each for each in FAMILIES.values() if each.multimodal == (stored.get("model_type") or "")), None)
    config = _read_multimodal(settings, overrides, family) if family else _read_text(settings, overrides)
    values = dict(config.settings)
    if values.pop("auto_map", None):
        warn_once(
            f"{origin} names code of its own in auto_map. That code is never run: the built-in family "
            f"{config.model_type} is used, and a saved model has no auto_map."
        )
    config = replace(config, name_or_path=name_or_path, settings=values, generation=generation or {})
    return _as_classifier(config, settings) if is_classifier(settings.values) else config


def _as_classifier(config: DecoderConfig, settings: SettingsReader) -> DecoderConfig:
    family, labels = FAMILIES[config.model_type], read_labels(settings)
    name = classifier_name(family.architecture, is_text_part=bool(family.multimodal) and not config.is_multimodal)
    values = {key: value for key, value in config.settings.items() if key not in HEAD_SETTINGS}
    values |= {"architectures": [name], **labels.settings()}
    if config.is_multimodal and config.pad_token_id is not None:  # Transformers finds padding by the inner setting.
        values[TEXT_SECTION] = {**values[TEXT_SECTION], "pad_token_id": config.pad_token_id}
    return replace(config, classifier=labels, settings=values, generation={})


def _read_text(stored: SettingsReader, overrides: Mapping[str, Any]) -> DecoderConfig:
    family, values = _family_of(stored)
    values = overridden(_unaliased(values, family), _unaliased(overrides, family))
    values = SettingsReader(values, stored.origin).without(PADDLENLP_ONLY, PADDLENLP_FIXED)
    values |= {"model_type": family.model_type, "architectures": [family.architecture]}
    settings = SettingsReader({**family.defaults, **values}, stored.origin)
    config = replace(family.read(settings), **read_shared_settings(settings), float8_block=read_float8_block(settings))
    given = SettingsReader(overrides, "An override of the model's config")  # The file is not to blame for these.
    given.ignore(settings.known | (overrides.keys() - settings.unread()))
    given.refuse_the_rest()
    settings.refuse_the_rest()
    return replace(config, settings=values)


def _read_multimodal(outer: SettingsReader, overrides: Mapping[str, Any], family: Family) -> DecoderConfig:
    """Read the text model. The settings around it belong to parts that do not run, so they are kept unchecked."""
    outer.get(TEXT_SECTION)
    text = outer.section(TEXT_SECTION)
    text.choice("model_type", family.model_type)
    # These may stand at either level. The outer token ids are those with which transformers generates.
    ids, tie = (
        {key: outer.values[key] for key in keys if outer.get(key, None) is not None} for keys in _AT_BOTH_LEVELS
    )
    values = {**tie, **text.values, **ids, "model_type": family.model_type}
    config = _read_text(SettingsReader(values, text.origin), overrides)
    inherited = {"architectures", *ids, *tie} - overrides.keys()
    inner = {key: value for key, value in config.settings.items() if key not in inherited}
    inner |= {key: text.values[key] for key in inherited if key in text.values}
    whole = {**outer.values, **{key: overrides[key] for key in (*ids, *tie) if key in overrides}, TEXT_SECTION: inner}
    return replace(config, settings=whole, float8_block=read_float8_block(outer) or config.float8_block)


def _family_of(settings: SettingsReader) -> tuple[Family, Mapping[str, Any]]:
    model_type = settings.values.get("model_type")
    for family in FAMILIES.values():
        if model_type == family.model_type:
            return family, settings.values
        if isinstance(model_type, str) and model_type in family.dialects:
            return family, family.dialects[model_type](settings)
    found = "has no model_type" if model_type is None else f'has the model_type "{model_type}", an unknown model family'
    known = sorted({*FAMILIES, *(family.multimodal for family in FAMILIES.values() if family.multimodal)})
    raise UserError(f"{settings.origin} {found}. The built-in families are {', '.join(known)}.")


def _unaliased(values: Mapping[str, Any], family: Family) -> dict[str, Any]:
    own = {key: value for key, value in values.items() if key not in family.aliases}
    return own | {key: values[alias] for alias, keys in family.aliases.items() if alias in values for key in keys}
