"""What cannot be trained, or not on this layout. All ranks raise together, before the first update."""

from collections.abc import Iterator

import paddle

from paddletrainer.distributed.layout import Layout
from paddletrainer.distributed.topology import Topology
from paddletrainer.engine.optimizers import Optimizers
from paddletrainer.errors import UserError

__all__ = ["check_optimizers", "check_trainable"]

# These scale each update by the norm of the whole tensor. Fleet's and incubate's are known by name.
_LAYER_WISE = {"Lamb", "DistributedFusedLamb", "LarsMomentumOptimizer"}


def check_trainable(model: paddle.nn.Layer, topology: Topology) -> None:
    """A pipeline stage may be wholly frozen, as long as another is not."""
    trains = any(not parameter.stop_gradient for parameter in model.parameters())
    if not topology.world.gather_numbers([trains]).any():
        raise UserError(
            f"{type(model).__name__} has nothing to train: it has no parameters, or all are frozen. "
            "Set stop_gradient=False on those that should learn."
        )


def check_optimizers(optimizers: Optimizers, topology: Topology) -> None:
    for problems in topology.world.gather_objects(list(_problems(optimizers, topology.layout))):
        if problems:
            raise UserError(problems[0])


def _problems(optimizers: Optimizers, layout: Layout) -> Iterator[str]:
    if layout.processes == layout.data:
        return
    if optimizers.needs_closure:
        yield (
            f"An optimizer that takes a closure, such as LBFGS, needs all weights and gradients on each rank, and "
            f"the layout {layout} divides them. Use data parallel alone, or another optimizer."
        )
    for clip in optimizers.clips:
        if not clip.works_on_shards:
            yield (
                f"{type(clip.rule).__name__} would see only one rank's gradients under the layout {layout}. Use "
                "Paddle's ClipGradByGlobalNorm, ClipGradByNorm or ClipGradByValue, or data parallel alone."
            )
    for member in optimizers.members if layout.tensor > 1 or layout.sharding_stage == 3 else ():
        if _LAYER_WISE & {kind.__name__ for kind in type(member).__mro__}:
            yield (
                f"{type(member).__name__} needs the norm of each whole weight, and the layout {layout} splits "
                "weights. Use data parallel, a pipeline, or sharding stage1 or stage2, or another optimizer."
            )
