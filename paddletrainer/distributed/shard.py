"""What this process holds of the model's whole tensors."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from paddletrainer.errors import UserError

if TYPE_CHECKING:
    from paddletrainer.distributed.topology import Topology

__all__ = ["Box", "Reader", "Shard", "describe"]

Shape = tuple[int, ...]
#: Given the name of a whole tensor and a slice for each axis, returns that block of it.
Reader = Callable[[str, tuple[slice, ...]], np.ndarray]


@dataclass(frozen=True)
class Box:
    """The block at `offset` of the whole, unfused, unpadded tensor `name`. It lies at `local_offset` here."""

    name: str
    whole_shape: Shape
    offset: Shape
    shape: Shape
    local_offset: Shape

    @classmethod
    def whole(cls, name: str, shape: Shape) -> "Box":
        origin = (0,) * len(shape)
        return cls(name, tuple(shape), origin, tuple(shape), origin)

    @classmethod
    def along(cls, name: str, whole_shape: Shape, axis: int, start: int, length: int, local_start: int = 0) -> "Box":
        """A stretch of one axis, with all of the others."""
        origin = (0,) * len(whole_shape)
        return cls(
            name,
            tuple(whole_shape),
            offset=_with(origin, axis, start),
            shape=_with(whole_shape, axis, length),
            local_offset=_with(origin, axis, local_start),
        )

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_whole(self) -> bool:
        return self.shape == self.whole_shape

    @property
    def slices(self) -> tuple[slice, ...]:
        """Where the block lies in the whole tensor."""
        return _slices(self.offset, self.shape)

    @property
    def local_slices(self) -> tuple[slice, ...]:
        """Where the block lies in the local tensor."""
        return _slices(self.local_offset, self.shape)

    def within(self, corner: Shape, shape: Shape) -> "Box | None":
        """The part inside a block of the local tensor, with `local_offset` counted from that block's corner."""
        low = np.maximum(self.local_offset, corner)
        high = np.minimum(np.add(self.local_offset, self.shape), np.add(corner, shape))
        if (high <= low).any():
            return None
        offset = low - self.local_offset + self.offset
        return replace(self, offset=_ints(offset), shape=_ints(high - low), local_offset=_ints(low - corner))


@dataclass(frozen=True)
class Shard:
    """One local tensor. What no box covers is padding.

    With a `flat_range` (start, stop), this process holds only that stretch of the flattened local tensor, as a
    vector; the stretch may run on past the end, into padding. Among the processes that hold the same values, one
    is the `owner`, so the owners' pieces tile each whole tensor exactly once.
    """

    local_shape: Shape
    boxes: tuple[Box, ...]
    flat_range: tuple[int, int] | None = None
    owner: bool = True

    @classmethod
    def whole(cls, name: str, shape: Shape) -> "Shard":
        return cls(tuple(shape), (Box.whole(name, shape),))

    @property
    def held_shape(self) -> Shape:
        """The shape of the array that `fill` makes and `cut` takes."""
        return self.local_shape if self.flat_range is None else (self.flat_range[1] - self.flat_range[0],)

    @property
    def is_split(self) -> bool:
        """Whether the other ranks of the tensor group hold other values."""
        return not all(box.is_whole for box in self.boxes)

    def pieces(self) -> list[Box]:
        """The blocks of whole tensors that are held, in the order of `cut`."""
        return [box for _, _, box in self._pieces()]

    def cut(self, held: np.ndarray) -> Iterator[tuple[Box, np.ndarray]]:
        """Each piece with its values, which are a view of `held` if that is contiguous."""
        flat = held.reshape(-1)
        for start, shape, box in self._pieces():
            index: Any = (*box.local_slices, ...)  # with the dots, even a scalar's values are a view
            yield box, flat[start : start + math.prod(shape)].reshape(shape)[index]

    def fill(self, read: Reader, dtype: Any) -> np.ndarray:
        """The array that this process holds, made by reading only its pieces. Padding is zero."""
        held = np.zeros(self.held_shape, dtype)
        for box, values in self.cut(held):
            values[...] = read(box.name, box.slices)
        return held

    def _pieces(self) -> Iterator[tuple[int, Shape, Box]]:
        """Each piece, after the start and shape of the contiguous block of the held array in which it lies."""
        size = math.prod(self.local_shape)
        start, stop = self.flat_range or (0, size)
        position = 0
        for corner, shape in _blocks(self.local_shape, min(start, size), min(stop, size)):
            for box in self.boxes:
                if piece := box.within(corner, shape):
                    yield position, shape, piece
            position += math.prod(shape)


def describe(model: Any, topology: "Topology") -> dict[str, Shard]:
    """The shard of each tensor in `model.state_dict()`; a tied one stands once, under its first name.

    This does not communicate. Call it on the model as the user built it, before a sharding stage wraps it.
    """
    declared = model.weight_boxes() if hasattr(model, "weight_boxes") else {}
    shards, seen, copies = {}, set(), _shared_copies(model)
    for name, tensor in model.state_dict().items():
        if id(tensor) in seen:
            continue
        seen.add(id(tensor))
        boxes = declared[name] if name in declared else [_box(_whole_name(model, name), tensor, topology)]
        shard = Shard(tuple(tensor.shape), tuple(boxes))
        is_copy = id(tensor) in copies or not getattr(tensor, "is_firstly_shared", True)
        owner = topology.replicas.rank == 0 and (shard.is_split or topology.tensor.rank == 0) and not is_copy
        shards[name] = replace(shard, owner=owner)
    return shards


def _shared_copies(model: Any) -> set[int]:
    """The ids of a `PipelineLayer`'s tensors that an earlier stage holds too. Fleet means to mark them, but fails."""
    later = (tie for tie in getattr(model, "shared_comm", {}).values() if model.global_rank != min(tie["ranks"]))
    return {id(tensor) for tie in later for tensor in tie["layer"].state_dict().values()}


def _whole_name(model: Any, name: str) -> str:
    """With virtual stages, a `PipelineLayer` names a layer by its chunk's start and its place in that chunk."""
    if getattr(model, "_num_virtual_pipeline_stages", 1) == 1:
        return name
    return re.sub(r"^(\d+)\.(\d+)\.", lambda found: f"{int(found[1]) + int(found[2])}.", name)


def _box(name: str, tensor: Any, topology: "Topology") -> Box:
    shape, group = tuple(tensor.shape), topology.tensor
    if group.size == 1 or not getattr(tensor, "is_distributed", False):
        return Box.whole(name, shape)
    axis = getattr(tensor, "split_axis", None)
    if axis is None:
        raise UserError(f"The parameter {name} has is_distributed set. Set its split_axis too, as fleet's layers do.")
    return Box.along(name, _with(shape, axis, shape[axis] * group.size), axis, shape[axis] * group.rank, shape[axis])


def _blocks(shape: Shape, start: int, stop: int) -> Iterator[tuple[Shape, Shape]]:
    """Corners and shapes of the rectangular blocks that make up a stretch of a flattened tensor, in order."""
    if start >= stop:
        return
    if not shape:
        yield (), ()
        return
    row_size = math.prod(shape[1:])
    while start < stop:
        row, inside = divmod(start, row_size)
        if rows := 0 if inside else (stop - start) // row_size:
            yield _with((0,) * len(shape), 0, row), _with(shape, 0, rows)
            start += rows * row_size
        else:
            end = min(row_size, stop - row * row_size)
            for corner, extent in _blocks(shape[1:], inside, end):
                yield (row, *corner), (1, *extent)
            start += end - inside


def _with(values: Shape, axis: int, value: int) -> Shape:
    changed = list(values)
    changed[axis] = value
    return tuple(changed)


def _ints(values: np.ndarray) -> Shape:
    return tuple(map(int, values))


def _slices(offset: Shape, shape: Shape) -> tuple[slice, ...]:
    return tuple(slice(start, start + length) for start, length in zip(offset, shape, strict=True))
