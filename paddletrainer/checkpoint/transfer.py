"""Moving values between this rank's live tensors and the stored pieces of whole tensors."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from paddletrainer.backend.tensors import is_on_host
from paddletrainer.checkpoint.agreement import together
from paddletrainer.checkpoint.background import Copy
from paddletrainer.checkpoint.foreign import adapters
from paddletrainer.checkpoint.pieces import PieceFile, StoredTensors
from paddletrainer.distributed.shard import Box, Shard
from paddletrainer.engine import Engine
from paddletrainer.engine.state import EncodedTensor, LocalTensor
from paddletrainer.errors import UserError
from paddletrainer.io import tensor_file
from paddletrainer.io.tensor_maps import listed
from paddletrainer.training.protocols import BuiltInModel, SupportsCheckpointNames, offers


class Collector:
    """Puts live tensors into a file. Without `copy`, they must not change until it is written."""

    def __init__(self, copy: Copy | None = None) -> None:
        self.file = PieceFile()
        self._copy = copy
        self._cut = _LatestCut()

    def add(self, prefix: str, tensor: Any, shard: Shard) -> None:
        """Add the pieces of a tensor that this rank owns."""
        if not shard.owner:
            return
        values, dtype = self._values(tensor), tensor_file.host_dtype(tensor.dtype)
        for index, box in enumerate(shard.pieces()):
            self.file.add(prefix + box.name, box, dtype, functools.partial(self._cut.piece, values, shard, index))
        for box in shard.boxes:
            if 0 in box.whole_shape:  # It has no pieces, but must not count as missing.
                self.file.add_whole(prefix + box.name, np.empty(box.whole_shape, dtype))

    def add_all(self, prefix: str, tensors: Mapping[str, LocalTensor]) -> None:
        for held in tensors.values():
            self.add(prefix, *held)

    def add_per_parameter(self, prefix: str, tensor: paddle.Tensor, shard: Shard) -> None:
        """Add a value that all holders of a parameter share, such as a count. The first entry's owner stores it."""
        for box in shard.pieces() if shard.owner else ():
            if not any(box.offset):
                self.file.add_whole(prefix + box.name, tensor_file.to_host(tensor))

    def _values(self, tensor: Any) -> Callable[[], np.ndarray]:
        """Return a function that gives the tensor as a host array."""
        if isinstance(tensor, EncodedTensor):  # What it decodes is already a copy.
            return tensor.numpy if self._copy is None else functools.partial(np.asarray, tensor.numpy())
        is_array = isinstance(tensor, np.ndarray)
        view = (lambda: tensor) if is_array else functools.partial(tensor_file.host_view, tensor)
        if self._copy is None:
            return view
        # An array that was read from a device is already a copy.
        values = self._copy(view()) if is_array or is_on_host(tensor) else view()
        return lambda: values


class _LatestCut:
    """Reads and cuts a tensor once for all of its pieces. A parameter of experts has hundreds, written in a row."""

    def __init__(self) -> None:
        self._source: object = None
        self._pieces: dict[int, np.ndarray] = {}

    def piece(self, values: Callable[[], np.ndarray], shard: Shard, index: int) -> np.ndarray:
        if values is not self._source or index not in self._pieces:
            self._source, self._pieces = values, dict(enumerate(piece for _, piece in shard.cut(values())))
        return self._pieces.pop(index)


def mismatches(boxes: Iterable[Box], stored: StoredTensors) -> Iterator[str]:
    """Yield each reason why these blocks cannot be read from the stored tensors."""
    for box in boxes:
        if box.name not in stored:
            yield f"{box.name} is missing"
        elif (shape := stored.specs[box.name].shape) != box.whole_shape:
            yield f"{box.name} is stored as {list(shape)}, but is {list(box.whole_shape)} here"


def read_shard(shard: Shard, stored: StoredTensors) -> np.ndarray:
    """Read only this rank's part of a tensor, in the stored dtype."""
    return shard.fill(stored.read, stored.specs[shard.boxes[0].name].dtype)


def load_tensor(held: LocalTensor, stored: StoredTensors) -> None:
    if 0 in held.shard.held_shape:
        return
    if isinstance(held.tensor, EncodedTensor):
        held.tensor.set_value(read_shard(held.shard, stored))
    else:
        tensor_file.assign(held.tensor, read_shard(held.shard, stored))


def model_weights(engine: Engine, stored: StoredTensors | None = None) -> dict[str, LocalTensor]:
    """Return the model's state, or the part that its `checkpoint_names` selects, such as an adapter.

    A built-in model selects by the `stored` tensors too, if it is about to load them.
    """
    model, live = engine.model, engine.stored.weights()
    if stored is not None and offers(model, BuiltInModel):
        kept = model.names_to_load(stored)
    elif offers(model, SupportsCheckpointNames):
        kept = model.checkpoint_names()
    elif adapters.is_adapter(model):
        # Checkpoints of earlier releases hold the base too.
        adapters.keep(model, [name for name, held in live.items() if held.shard.boxes[0].name in (stored or ())])
        kept = adapters.checkpoint_names(model)
    else:
        kept = _names_in_state(model)
    return {name: held for name, held in live.items() if name in kept}


def weights_outside_model(engine: Engine) -> dict[str, LocalTensor]:
    """Return the criterion's parameters, and any others that the model's state dict leaves out."""
    own = _names_in_state(engine.model)
    return {name: held for name, held in engine.stored.weights().items() if name not in own}


def tied_names(model: Any) -> dict[str, str]:
    """Map each further name of a tied tensor in the model's state dict to its first name."""
    first: dict[int, str] = {}
    names = {name: first.setdefault(id(tensor), name) for name, tensor in model.state_dict().items()}
    return {name: earlier for name, earlier in names.items() if name != earlier}


def load_all(
    engine: Engine, live: Mapping[str, LocalTensor], stored: StoredTensors, masters: StoredTensors, source: Path
) -> None:
    """Overwrite all of `live`, or nothing. A tensor whose dtype has changed is loaded from its master weight."""
    world = engine.topology.world
    here = {box.name: box for held in live.values() for box in held.shard.boxes}
    reports = world.gather_objects((list(here), list(mismatches(here.values(), stored))))
    needed = {name for names, _ in reports for name in names}
    problems = [problem for _, found in reports for problem in found]
    problems += [f"{name} has no place in the model" for name in stored if name not in needed]
    if problems:
        raise UserError(
            f"{source} does not fit this model: {listed(dict.fromkeys(problems), 30)}. "
            "Build the model as it was when it was saved, or start in another output_dir."
        )
    with together(world):
        for held in live.values():
            load_tensor(held, stored if _is_as_stored(held, stored) or not _has(masters, held) else masters)
    engine.stored.weights_changed()


def would_use_masters(live: Mapping[str, LocalTensor], stored: StoredTensors) -> bool:
    """Return whether `load_all` has any use for master weights."""
    return any(held.shard.boxes[0].name in stored and not _is_as_stored(held, stored) for held in live.values())


def load_masters(engine: Engine, stored: StoredTensors, masters: StoredTensors) -> None:
    """Load the master weights. After a float32 run there are none, and the stored weights take their place."""
    with together(engine.topology.world):
        for held in engine.stored.masters().values():
            if best := next((each for each in (masters, stored) if _has(each, held)), None):
                load_tensor(held, best)


def _is_as_stored(held: LocalTensor, stored: StoredTensors) -> bool:
    return stored.specs[held.shard.boxes[0].name].dtype == tensor_file.host_dtype(held.tensor.dtype)


def _has(stored: StoredTensors, held: LocalTensor) -> bool:
    return not any(mismatches(held.shard.boxes, stored))


def _names_in_state(model: Any) -> set[str]:
    """Return the state dict's names, and the attribute paths by which the engine knows renamed parameters."""
    state = model.state_dict()
    stored = set(map(id, state.values()))
    return {*state, *(name for name, parameter in model.named_parameters() if id(parameter) in stored)}
