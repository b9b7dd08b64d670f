"""What every spec states, and the specs of the smallest parts: projections, norms and embeddings."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from paddletrainer.distributed.layout import Layout
from paddletrainer.distributed.shard import Box
from paddletrainer.models.specs.quantization import Quantization

#: Given the size of an axis that tensor parallel splits, returns one rank's part of it. `range` returns all of it.
Share = Callable[[int], range]


def share_of(rank: int, ranks: int) -> Share:
    """The shares differ in length by one at most, and no share is longer than that of the last rank."""
    return lambda size: range(size * rank // ranks, size * (rank + 1) // ranks)


@dataclass(frozen=True, kw_only=True)
class PassSizes:
    """What decides the activations of a micro-batch, apart from the layout. A size is the bytes of one element."""

    tokens: int
    #: The length of the longest sample.
    length: int
    lora_rank: int = 0
    lora_dropout: bool = False
    use_dora: bool = False
    weight_size: int = 4
    product_size: int = 4
    on_cpu: bool = False
    quantization: Quantization | None = None

    @property
    def cast_size(self) -> int:
        """The size of a weight's copy in the dtype of the products, or 0 if the weight has that dtype."""
        return self.product_size if self.product_size < self.weight_size else 0


class PartSpec:
    """A part of the model. Its costs are those of its children, plus what a subclass adds."""

    def children(self) -> dict[str, "PartSpec"]:
        """Return the parts inside this one, by their attribute names."""
        return {}

    def parameters(self, path: str, share: Share) -> dict[str, list[Box]]:
        """Return this part's own parameters by name, each as the blocks of whole tensors that one rank holds."""
        return {}

    def initial_value(self, name: str, shape: tuple[int, ...], generator: np.random.Generator) -> np.ndarray | None:
        """Return how one of this part's own whole tensors starts in a new model, or None for the usual values."""
        return None

    def flops(self, length: int, per_weight: int) -> float:
        """Return the FLOPs of both passes for one token of a sample, where each weight costs `per_weight`."""
        return sum(child.flops(length, per_weight) for child in self.children().values())

    def kept_bytes(self, sizes: PassSizes, layout: Layout) -> int:
        """Return the activations that the fullest rank keeps from the forward pass for the backward pass."""
        return sum(child.kept_bytes(sizes, layout) for child in self.children().values())

    def score_bytes(self, sizes: PassSizes, layout: Layout) -> int:
        """Return how much of a mixer's `kept_bytes` is saved by recomputing only its attention kernel."""
        return 0

    def working_bytes(self, sizes: PassSizes, layout: Layout) -> int:
        """Return the memory that is needed only while the backward pass is inside this part."""
        return max((child.working_bytes(sizes, layout) for child in self.children().values()), default=0)

    def layout_problems(self, layout: Layout) -> list[str]:
        """Return the reasons why this part cannot be divided as `layout` asks."""
        return [*dict.fromkeys(text for child in self.children().values() for text in child.layout_problems(layout))]

    def walk(self, path: str = "") -> Iterator[tuple[str, "PartSpec"]]:
        """Yield this part and all parts inside it, with their dotted paths."""
        yield path, self
        for name, child in self.children().items():
            yield from child.walk(f"{path}.{name}" if path else name)


@dataclass(frozen=True)
class LinearSpec(PartSpec):
    """One matrix product, which may compute several projections side by side. Its weight is [inputs, outputs]."""

    inputs: int
    #: The widths of the sections of each projection. Tensor parallel splits each section on its own.
    projections: Mapping[str, tuple[int, ...]]
    bias: bool
    #: Whether tensor parallel splits the rows, and not the columns. Such a product has only one projection.
    row_parallel: bool = False

    @property
    def outputs(self) -> int:
        return sum(map(sum, self.projections.values()))

    def paths(self, path: str) -> dict[str, tuple[int, ...]]:
        """Return the projections by their paths. They are siblings of the product at `path`."""
        return {f"{path.rpartition('.')[0]}.{name}": sections for name, sections in self.projections.items()}

    def parameters(self, path: str, share: Share) -> dict[str, list[Box]]:
        paths = self.paths(path)
        if self.row_parallel:
            weight = [self._rows(f"{name}.weight", self.outputs, share) for name in paths]
        else:
            weight = self._columns(paths, "weight", (self.inputs,), share)
        return {"weight": weight} | ({"bias": self._columns(paths, "bias", (), share)} if self.bias else {})

    def lora_parameters(self, path: str, share: Share, rank: int, targets: Collection[str]) -> dict[str, list[Box]]:
        """Return the two factors of an adapter. Those of the projections in `targets` lie side by side."""
        paths = {name: sections for name, sections in self.paths(path).items() if name in targets}
        a = (self._rows(f"{name}.lora_A", rank, share) for name in paths)
        return {
            "lora_A": [replace(box, local_offset=(0, index * rank)) for index, box in enumerate(a)],
            "lora_B": self._columns(paths, "lora_B", (rank,), share),
        }

    def flops(self, length: int, per_weight: int) -> float:
        return per_weight * self.inputs * self.outputs

    def kept_bytes(self, sizes: PassSizes, layout: Layout) -> int:
        """Count the 16-bit copy of a float32 weight, and what an adapter keeps.

        An adapter keeps `x @ A`, its B padded to all projections, and under tensor parallel a copy of A. Its dropout
        keeps a mask and what is left of x, and DoRA keeps the result.
        """
        cast = 0 if sizes.quantization else sizes.cast_size * self.inputs * self.outputs // layout.tensor
        if not sizes.lora_rank:
            return cast
        boxes = self.parameters("", share_of(layout.tensor - 1, layout.tensor))["weight"]
        inputs, outputs = boxes[0].shape[0], sum(box.shape[1] for box in boxes)
        per_rank = sizes.tokens + outputs + inputs * (layout.tensor > 1)
        per_token = sizes.lora_dropout * inputs * (sizes.product_size + 1)
        per_token += sizes.use_dora * outputs * sizes.product_size
        return cast + sizes.product_size * sizes.lora_rank * len(self.projections) * per_rank + sizes.tokens * per_token

    def _rows(self, name: str, width: int, share: Share) -> Box:
        rows = share(self.inputs) if self.row_parallel else range(self.inputs)
        return Box.along(name, (self.inputs, width), 0, rows.start, len(rows))

    def _columns(self, paths: dict[str, tuple[int, ...]], kind: str, rows: tuple[int, ...], share: Share) -> list[Box]:
        """Return one rank's columns of each section of each projection, side by side."""
        boxes, filled = [], 0
        for path, sections in paths.items():
            shape, start = (*rows, sum(sections)), 0
            for size in sections:
                mine = range(size) if self.row_parallel else share(size)
                boxes.append(Box.along(f"{path}.{kind}", shape, len(rows), start + mine.start, len(mine), filled))
                start, filled = start + size, filled + len(mine)
        return boxes


@dataclass(frozen=True)
class NormSpec(PartSpec):
    """RMSNorm or LayerNorm, over the hidden state or over each attention head."""

    width: int
    epsilon: float
    layer_norm: bool = False
    per_head: bool = False
    #: Whether the scale is 1 + weight.
    zero_centered: bool = False

    def parameters(self, path: str, share: Share) -> dict[str, list[Box]]:
        names = ("weight", "bias") if self.layer_norm else ("weight",)
        return {name: [Box.whole(f"{path}.{name}", (self.width,))] for name in names}

    def initial_value(self, name: str, shape: tuple[int, ...], generator: np.random.Generator) -> np.ndarray | None:
        return np.zeros(shape, np.float32) if self.zero_centered else None


@dataclass(frozen=True)
class EmbeddingSpec(PartSpec):
    """A table whose rows tensor parallel splits."""

    rows: int
    width: int
    #: This multiplies the rows that are looked up.
    scale: float = field(default=1.0, kw_only=True)

    def parameters(self, path: str, share: Share) -> dict[str, list[Box]]:
        mine = share(self.rows)
        return {"weight": [Box.along(f"{path}.weight", (self.rows, self.width), 0, mine.start, len(mine))]}
