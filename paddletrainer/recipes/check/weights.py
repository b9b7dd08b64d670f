"""Counts the weights that a rank holds. Routed experts are counted apart, because other ranks divide and copy them."""

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

from paddletrainer.distributed.layout import Layout
from paddletrainer.models.specs.experts import GroupedLinearSpec
from paddletrainer.models.specs.parts import LinearSpec, PartSpec, share_of
from paddletrainer.models.specs.quantization import Quantization
from paddletrainer.recipes.check.adapters import AdapterParts

# Stage 3 does not slice parameters up to this size. The engine's own constant cannot be imported without Paddle.
LARGEST_UNSLICED = 1024


class Tally(NamedTuple):
    """The elements of some parameters."""

    total: int = 0
    #: Those of the parameters that stage 3 leaves whole, and those of the largest parameter.
    unsliced: int = 0
    largest: int = 0

    @classmethod
    def of(cls, counted: Iterable[tuple["Tally", int]]) -> "Tally":
        """Join tallies, each of which occurs so many times."""
        total = unsliced = largest = 0
        for each, count in counted:
            total, unsliced = total + count * each.total, unsliced + count * each.unsliced
            largest = max(largest, each.largest)
        return cls(total, unsliced, largest)

    def share(self, ranks: int, stage: int) -> int:
        """Return the elements that one of the sharding ranks updates."""
        whole = self.unsliced * (stage == 3)
        return whole + math.ceil((self.total - whole) / ranks)


class Weights(NamedTuple):
    """What the fullest rank holds, before sharding divides it."""

    common: Tally
    routed: Tally

    @classmethod
    def of(cls, counted: Iterable[tuple["Weights", int]]) -> "Weights":
        listed = list(counted)
        return cls(Tally.of((each.common, n) for each, n in listed), Tally.of((each.routed, n) for each, n in listed))

    @property
    def total(self) -> int:
        return self.common.total + self.routed.total

    @property
    def largest(self) -> int:
        return max(self.common.largest, self.routed.largest)


def sharding_ranks(layout: Layout) -> tuple[int, int]:
    """Return over how many ranks each part of `Weights` is sharded."""
    return layout.sharding, layout.expert_sharding


class Compression(NamedTuple):
    """Makes a quantized weight count as so many floats of `weight_size` bytes as would take its memory."""

    quantization: Quantization
    weight_size: int


def count_weights(
    spec: PartSpec,
    tensor_ranks: int = 1,
    expert_ranks: int = 1,
    lora_rank: int = 0,
    compression: Compression | None = None,
    adapter: AdapterParts | None = None,
) -> Weights:
    """Count the parameters, or with a `lora_rank` the adapters. Tied parameters count once."""
    common: dict[str, int] = {}
    routed: dict[str, int] = {}
    for path, part in spec.walk():
        sizes, ranks = (routed, expert_ranks) if isinstance(part, GroupedLinearSpec) else (common, tensor_ranks)
        share = share_of(ranks - 1, ranks)
        parameters = {} if lora_rank else part.parameters(path, share)
        if lora_rank and adapter:
            parameters = {boxes[0].name: boxes for boxes in adapter.parameters(part, path, share, lora_rank)}
        elif lora_rank and isinstance(part, LinearSpec | GroupedLinearSpec):
            parameters = part.lora_parameters(path, share, lora_rank, part.paths(path))
        sizes |= {boxes[0].name: sum(box.size for box in boxes) for boxes in parameters.values()}
        if compression and not lora_rank and isinstance(part, LinearSpec | GroupedLinearSpec):
            name = parameters["weight"][0].name
            sizes[name] = compression.quantization.stored_bytes(part.inputs, sizes[name]) // compression.weight_size
    return Weights(_tally(common.values()), _tally(routed.values()))


layer_weights = functools.lru_cache(1024)(count_weights)


def _tally(sizes: Iterable[int]) -> Tally:
    return Tally.of((Tally(size, size * (size <= LARGEST_UNSLICED), size), 1) for size in sizes)
