"""What a family's file provides."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from paddletrainer.models.config import DecoderConfig
from paddletrainer.models.settings import Settings

__all__ = ["Family", "Naming"]


@dataclass(frozen=True)
class Naming:
    """How a library's files name the decoder's tensors. The decoder's own names are those of Hugging Face's Llama."""

    #: What stands in place of "model.".
    prefix: str
    #: The decoder's words for its layers, and the library's.
    words: Mapping[str, str] = field(default_factory=dict)
    #: Projections are stored as [out, in].
    transposed: bool = False

    def stored(self, name: str) -> str:
        parts = [self.words.get(part, part) for part in name.split(".")]
        path = ".".join(filter(None, parts))
        return self.prefix + path.removeprefix("model.") if path.startswith("model.") else path


@dataclass(frozen=True)
class Family:
    model_type: str
    #: The class that Hugging Face builds for it.
    architecture: str
    read: Callable[[Settings], DecoderConfig]
    paddlenlp: Naming
    hugging_face: Naming = field(default_factory=lambda: Naming("model.", transposed=True))
    #: Other names for settings, each with the keys that it sets.
    aliases: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    #: PaddleNLP's own `model_type`, where it has one, and how to restate such a config.
    dialects: Mapping[str, Callable[[Settings], dict[str, Any]]] = field(default_factory=dict)
