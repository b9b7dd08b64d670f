"""A window's losses and gradient norms: read from the device once, and added up over all ranks."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import paddle
from paddle import _C_ops

from paddletrainer.engine.clipping import Clip
from paddletrainer.engine.gradients import widened
from paddletrainer.engine.replicas import Replicas
from paddletrainer.engine.schedule import Losses
from paddletrainer.errors import NonFiniteError

__all__ = ["Update", "measure"]


@dataclass
class Update:
    """What one window gave, the same on every rank. Norms are those before clipping."""

    losses: dict[str, float] = field(default_factory=dict)  # "loss" and its named parts
    squared_norms: dict[str, float] = field(default_factory=dict)  # by whole name
    clipped_squares: dict[str, float] = field(default_factory=dict)  # of all that a clip covers, by its key
    skipped: bool = False  # the loss scale was too high

    @property
    def grad_norm(self) -> float:
        return math.sqrt(sum(self.squared_norms.values()))

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.losses.get("loss", 0.0)) and math.isfinite(self.grad_norm)

    def failure(self, number: int) -> NonFiniteError:
        loss = self.losses.get("loss", 0.0)
        broken = next((name for name, value in self.squared_norms.items() if not math.isfinite(value)), "the model")
        cause = f"The gradient of {broken} is not finite" if math.isfinite(loss) else f"The loss is {loss}"
        return NonFiniteError(
            f"{cause} at step {number}, so that update was not made. Check this step's data, or lower learning_rate."
        )


def measure(
    gradients: Mapping[str, paddle.Tensor], losses: Losses, clips: Sequence[Clip], replicas: Replicas
) -> Update:
    """Every rank must call it. Each element of a gradient counts once, on the rank that owns it."""
    topology, shards = replicas.topology, replicas.shards
    if topology.model.rank:  # the ranks of one model have the same losses
        losses = Losses()
    values = iter(_read([*map(_squared_norm, gradients.values()), *losses.terms, *(part[1] for part in losses.parts)]))
    # A copy that is not finite must stop all ranks too.
    squares = {
        name: square
        for name, square in zip(gradients, values, strict=False)
        if shards[name].owner or not math.isfinite(square)
    }
    mine = (
        [(replicas.whole_names[name], square) for name, square in squares.items()],
        [(clip.key, sum(squares.get(name, 0.0) for name in clip.names)) for clip in clips],
        [("loss", next(values) / topology.replicas.size) for _ in losses.terms],
        [(name, next(values) * weight) for name, _, weight in losses.parts],
        [(name, weight) for name, _, weight in losses.parts],
    )
    norms, clipped, loss, parts, weights = map(_totals, zip(*topology.world.gather_objects(mine), strict=True))
    return Update({name: total / weights[name] for name, total in parts.items()} | loss, norms, clipped)


def _totals(of_ranks: Iterable[Iterable[tuple[str, float]]]) -> dict[str, float]:
    """Added in the order of the ranks, so that all get the same bits."""
    totals: dict[str, float] = {}
    for terms in of_ranks:
        for name, value in terms:
            totals[name] = totals.get(name, 0.0) + value
    return totals


def _squared_norm(gradient: paddle.Tensor) -> paddle.Tensor:
    gradient = gradient.detach()  # Paddle's gradients ask for gradients themselves
    if gradient.is_selected_rows():
        gradient = _C_ops.merge_selected_rows(gradient)._get_tensor_from_selected_rows()
    if gradient.dtype not in (paddle.float32, paddle.float64):
        gradient = paddle.as_real(gradient) if gradient.is_complex() else widened(gradient)
    return _C_ops.squared_l2_norm(gradient)


def _read(scalars: list[Any]) -> list[float]:
    """Bring scalars to the host, waiting for the device once."""
    if paddle.get_device() == "cpu":
        return [float(each.item() if hasattr(each, "item") else each) for each in scalars]
    tensors = [each if isinstance(each, paddle.Tensor) else paddle.to_tensor(each) for each in scalars]
    return paddle.concat([each.astype("float64").reshape([1]) for each in tensors]).tolist() if tensors else []
