"""Counts what an adapter trains, if it is more or less than two factors on every projection."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from paddletrainer.distributed.shard import Box
from paddletrainer.models import DecoderConfig, LoRAConfig
from paddletrainer.models.lora.modules import magnitude_boxes
from paddletrainer.models.specs.experts import GroupedLinearSpec
from paddletrainer.models.specs.parts import LinearSpec, PartSpec, Share
from paddletrainer.models.weights import shapes


@dataclass(frozen=True)
class AdapterParts:
    """The paths of the adapted projections, and the whole tensors that are trained in full."""

    targets: frozenset[str]
    saved: frozenset[str]
    use_dora: bool
    trains_head: bool

    @classmethod
    def of(cls, lora: LoRAConfig | None, config: DecoderConfig) -> "AdapterParts | None":
        """Return None for the usual adapter, which is the same in equal layers and so is counted faster."""
        if not lora or not (lora.target_modules or lora.use_dora or lora.saved_modules(config)):
            return None
        saved = frozenset(lora.saved_tensors(config))
        trains_head = (shapes.EMBEDDING if config.tie_word_embeddings else shapes.HEAD) in saved
        return cls(frozenset(lora.targets(config)), saved, lora.use_dora, trains_head)

    def parameters(self, part: PartSpec, path: str, share: Share, rank: int) -> Iterator[list[Box]]:
        """Yield the blocks of each parameter that is trained in one part of the model."""
        own: Mapping[str, list[Box]] = part.parameters(path, share) if self.saved else {}
        yield from (boxes for boxes in own.values() if boxes[0].name in self.saved)
        if isinstance(part, LinearSpec | GroupedLinearSpec):
            factors = part.lora_parameters(path, share, rank, self.targets)
            yield from filter(None, [*factors.values(), self.use_dora and magnitude_boxes(factors["lora_B"])])
