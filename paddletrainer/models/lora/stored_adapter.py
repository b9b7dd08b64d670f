"""An adapter as whole tensors on the host, and its merging into a base. Paddle is not needed."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from paddletrainer.errors import UserError
from paddletrainer.io import tensor_file
from paddletrainer.io.tensor_maps import LazyTensors
from paddletrainer.models.config import DecoderConfig
from paddletrainer.models.lora.config import LoRAConfig
from paddletrainer.models.lora.modules import FACTORS, MAGNITUDE
from paddletrainer.models.specs.quantization import Quantization
from paddletrainer.models.weights import shapes, tables
from paddletrainer.monitoring.messages import warn_once


@dataclass(frozen=True)
class Adapter:
    """`tensors` holds `<path>.lora_A`, [in, r], and `<path>.lora_B`, [r, out], for each adapted path.

    Under DoRA it has their magnitudes too. Any other tensor takes the place of the base's of that name.
    """

    config: LoRAConfig
    tensors: Mapping[str, np.ndarray]
    #: The contents of the adapter's own `generation_config.json`.
    generation: Mapping[str, Any] = field(default_factory=dict)
    #: How the base was quantized when the adapter was saved.
    quantization: Quantization | None = None
    #: Whether it was trained with a head apart from the embedding, although its base ties them.
    unties: bool = False
    #: The rows of the base that were given to new tokens before it was trained.
    new_token_ids: Sequence[int] = ()

    @property
    def base_tensors(self) -> dict[str, np.ndarray]:
        return {name: array for name, array in self.tensors.items() if not name.endswith(FACTORS)}

    def fit(self, config: DecoderConfig) -> DecoderConfig:
        """Return the base's config with the vocabulary and the head that this adapter needs."""
        config = config.replace(tie_word_embeddings=False) if self.unties else config
        rows = {
            name: len(self.tensors[name]) if name in self.tensors else config.vocab_size
            for name in tables.tables_of(config)
        }
        if len({*rows.values()}) > 1:
            sizes = " and ".join(f"{name} has {count:,} rows" for name, count in rows.items())
            raise UserError(f"With the adapter, {sizes}. It must hold both, or be given the base that it was made for.")
        return config.with_vocab_size(rows[shapes.EMBEDDING])

    def warn_of_other_base(self, quantization: Quantization | None) -> None:
        """Warn if the adapter has learned to correct the rounding of weights that the model does not have."""
        if self.quantization and str(self.quantization) != str(quantization):
            warn_once(
                f"The adapter was trained on quantized weights ({self.quantization}), and this model's are "
                f"{quantization or 'not quantized'}, so its results differ. For the model as it was trained, set "
                f"{self.quantization.settings}."
            )

    def tensors_for(self, lora: LoRAConfig) -> Mapping[str, np.ndarray]:
        """Return the tensors as a model with the settings `lora` holds them. PiSSA's are stored side by side."""
        if not math.isclose(lora.scale, self.config.scale):
            raise UserError(
                f"The stored adapter has the scale {self.config.scale:g}, but the model's has {lora.scale:g}. "
                "Use the same lora_rank, lora_alpha and rslora."
            )
        if not lora.pissa or self.config.r != 2 * lora.r:
            return self.tensors
        halves = dict(self.tensors)
        for name in (name for name in self.tensors if name.endswith((".lora_A", ".lora_B"))):
            start = name.replace(".lora_", ".start_")
            halves[name], halves[start] = np.split(self.tensors[name], 2, axis=1 if name.endswith("A") else 0)
        return halves

    def merged(self, base: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        """Return the base's weights with the adapter added. They are made one at a time, in float32 or wider.

        They fit the config that `fit` returns.
        """
        base, own = tables.untied(base) if self.unties else base, self.base_tensors

        def make(name: str) -> np.ndarray:
            weight, path = own[name] if name in own else base[name], name.removesuffix(".weight")
            dtype = np.float64 if weight.dtype == np.float64 else np.float32
            weight = tensor_file.convert(weight, np.dtype(dtype))
            if f"{path}.lora_A" not in self.tensors:
                return weight
            a, b = (tensor_file.convert(self.tensors[f"{path}.lora_{side}"], weight.dtype) for side in "AB")
            weight = weight + a @ (b * self.config.scale)
            if not self.config.use_dora:
                return weight
            norms = np.linalg.norm(weight, axis=0).clip(min=np.finfo(dtype).tiny)
            return weight / norms * tensor_file.convert(self.tensors[f"{path}.{MAGNITUDE}"], weight.dtype)

        return LazyTensors([*base, *own], make)
