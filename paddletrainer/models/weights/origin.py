"""Resolves a model's name to a full model, or to an adapter and its base model, each with a revision."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from paddletrainer.models.config import DecoderConfig
from paddletrainer.models.lora import adapter_files
from paddletrainer.models.weights import adapter_labels, folder, hub
from paddletrainer.monitoring.messages import warn_once


@dataclass(frozen=True)
class Origin:
    """`base` and `revision` name the full model. `adapter` names the adapter to load on it, if there is one."""

    base: str
    revision: str | None = None
    adapter: str | None = None
    adapter_revision: str | None = None

    def base_folder(self, weights: bool = False) -> Path:
        return hub.resolve(self.base, weights, self.revision)

    def adapter_folder(self, weights: bool = False) -> Path | None:
        return hub.resolve(self.adapter, weights, self.adapter_revision) if self.adapter else None

    def read_config(self, **overrides: Any) -> DecoderConfig:
        """Read the base's config. The adapter's labels, or its generation settings such as stop ids, override it."""
        if (path := self.adapter_folder()) and adapter_labels.is_classifier(path):
            labels = adapter_labels.read(path, lambda: self.adapter_folder(weights=True))
            config = folder.read_config(self.base_folder(), self.base, **labels).replace(**overrides)
        else:
            config = folder.read_config(self.base_folder(), self.base, **overrides)
        own = folder.read_generation(path) if path else {}
        return replace(config, revision=self.revision, generation={**config.generation, **own})


def locate(name_or_folder: str | os.PathLike[str], revision: str | None = None, lora_path: str | None = None) -> Origin:
    """Return the origin of a model. `lora_path` is an adapter to load on a full model.

    `revision` pins the hub model that is named. If an adapter's folder is named, it pins the base.
    """
    name, revision = os.fspath(name_or_folder), revision or None
    path = hub.resolve(name, weights=False, revision=revision)
    if base := adapter_files.base_of(path):
        if hub.is_folder(name):
            return Origin(base, _base_revision(base, revision, path), name)
        return Origin(base, _base_revision(base, None, path), name, revision)
    path_of_adapter = hub.resolve(lora_path, weights=False) if lora_path else None
    return Origin(name, _base_revision(name, revision, path_of_adapter), lora_path or None)


def _base_revision(base: str, asked: str | None, adapter_folder: Path | None) -> str | None:
    if hub.is_folder(base):
        if asked:
            warn_once(f"revision is {asked!r}, which has no effect: {base} is a folder, and not a model on the hub.")
        return None
    own = adapter_files.revision_of(adapter_folder, base) if adapter_folder else None
    if asked and own and asked != own:
        warn_once(f"The adapter in {adapter_folder} was trained on revision {own!r} of {base}, but {asked!r} is used.")
    return asked or own
