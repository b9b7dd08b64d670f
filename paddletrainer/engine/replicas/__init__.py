"""How the data ranks share gradients, optimizer state and weights.

Fleet partitions and communicates. Its wrappers fuse that with the optimizer's step, so the policies call their pieces.
"""

import paddle

from paddletrainer.distributed.topology import Topology
from paddletrainer.engine.replicas.gathering import make_whole
from paddletrainer.engine.replicas.owners import Stage1, Stage2
from paddletrainer.engine.replicas.single import Replicas
from paddletrainer.engine.replicas.slices import Stage3
from paddletrainer.engine.replicas.whole import DataParallel

__all__ = ["Replicas", "make_whole", "replica_policy"]


def replica_policy(model: paddle.nn.Layer, topology: Topology) -> Replicas:
    """Every rank must call it."""
    if topology.replicas.size == 1:
        return Replicas(model, topology)
    return (DataParallel, Stage1, Stage2, Stage3)[topology.layout.sharding_stage](model, topology)
