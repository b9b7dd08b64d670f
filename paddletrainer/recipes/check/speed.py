"""The time of an update, estimated from the model's spec and from assumed rates. docs/check.md gives the method."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from paddletrainer.distributed.layout import Layout
from paddletrainer.models.specs.parts import PassSizes
from paddletrainer.recipes.check.cluster import Cluster, CopyRings, Rings
from paddletrainer.recipes.check.layer_speed import (
    FORWARD_SHARE,
    MEMORY_BYTES_PER_SECOND,
    layer_seconds,
    layer_wait,
    product_seconds,
)
from paddletrainer.recipes.check.memory import Workload, within_layers
from paddletrainer.recipes.check.pipeline_ranks import PipelineRank

# What the built-in models and the engine do, as counted on the simulator.
_TRAFFIC_PER_LOGIT = 40
_TRAFFIC_PER_UPDATED_WEIGHT = 56


@dataclass(frozen=True)
class UpdateTime:
    """The seconds of one update. `waiting` is the communication that no computation hides, and a pipeline's bubble."""

    computing: float
    waiting: float

    @property
    def total(self) -> float:
        return self.computing + self.waiting


def update_time(work: Workload, layout: Layout, cluster: Cluster) -> UpdateTime:
    """Estimate an update by its slowest pipeline rank."""
    sizes, rings = work.of_one_rank(layout), cluster.rings(layout)
    ranks = (_Rank(work, sizes, held, layout, rings) for held in work.pipeline_ranks.distinct(layout, work.plan))
    return max((rank.update_time() for rank in ranks), key=lambda time: time.total)


class _Pool(NamedTuple):
    """Weights that the same ranks copy: the routed experts, or all others."""

    weights: int
    trained: int
    #: The trained weights that are in embeddings.
    embeddings: float
    copies: CopyRings
    stage: int


class _Traffic(NamedTuple):
    """The seconds for which a pool's collectives run beside each pass of an update."""

    first_forward: float
    later_forward: float
    earlier_backward: float
    last_backward: float
    #: The share of the first bucket. Nothing runs before it has arrived, or after its gradients have left.
    edge: float


@dataclass(frozen=True)
class _Rank:
    work: Workload
    sizes: PassSizes
    held: PipelineRank
    layout: Layout
    rings: Rings

    def update_time(self) -> UpdateTime:
        work, layout = self.work, self.layout
        plain, again, within_model = self._head_seconds(), 0.0, self._pipeline_wait()
        for (layers, part), count in self.held.units(work.plan).items():
            for layer in layers:
                seconds = layer_seconds(layer, part, self.sizes, within_layers(layout))
                plain, again = plain + count * seconds.both_passes, again + count * seconds.recompute
                within_model += count * layer_wait(layer, part, self.sizes, layout, self.rings)
        micro_batch, forward = plain + again, FORWARD_SHARE * plain
        optimizer = self._update_traffic() / MEMORY_BYTES_PER_SECOND
        bubble = (micro_batch + within_model) * (layout.pipeline - 1) / layout.virtual_stages
        among_replicas = self._replica_wait(forward, micro_batch - forward)
        return UpdateTime(
            work.accumulation * micro_batch + optimizer, work.accumulation * within_model + bubble + among_replicas
        )

    def _pools(self) -> Iterator[_Pool]:
        layout, lora_rank = self.layout, self.work.lora_rank
        base, trained = self.held.weights(layout, 0, self.work.compression), self.held.weights(layout, lora_rank)
        tables = 0 if lora_rank else sum(each.rows * each.width for each in self.held.ends.embeddings.values())
        yield _Pool(
            base.common.total, trained.common.total, tables / layout.tensor, self.rings.common, layout.sharding_stage
        )
        if base.routed.total:
            stage = layout.sharding_stage if layout.expert_sharding > 1 else 0
            yield _Pool(base.routed.total, trained.routed.total, 0, self.rings.routed, stage)

    def _update_traffic(self) -> float:
        """Gradients are cleared once. Stages 2 and 3 clear them for each micro-batch, and add it to their share."""
        traffic = 0.0
        for pool in self._pools():
            share, sums = pool.trained / pool.copies.sharding.ranks, self.work.accumulation if pool.stage > 1 else 1
            traffic += self.work.gradient_size * (sums * pool.trained + 3 * (sums - 1) * share)
            traffic += _TRAFFIC_PER_UPDATED_WEIGHT * share
        return traffic

    def _head_seconds(self) -> float:
        if not (head := self.held.ends.head) or self.work.config.classifier:
            return 0.0
        logits = self.sizes.tokens * self.work.config.vocab_size / self.layout.tensor
        return product_seconds(head, self.sizes, self.layout) + logits * _TRAFFIC_PER_LOGIT / MEMORY_BYTES_PER_SECOND

    def _pipeline_wait(self) -> float:
        if self.layout.pipeline == 1:
            return 0.0
        size = self.sizes.tokens * self.work.config.hidden_size * self.sizes.product_size
        ranks = self.layout.tensor if self.layout.sequence_parallel else 1
        return 2 * self.layout.virtual_stages * self.rings.pipeline.network.send_seconds(size / ranks)

    def _replica_wait(self, forward: float, backward: float) -> float:
        """Weights are gathered behind a forward pass, and gradients are reduced behind a backward pass."""
        traffic = [self._replica_traffic(pool) for pool in self._pools()]

        def exposed(seconds: Callable[[_Traffic], float], computation: float) -> float:
            return max(sum(map(seconds, traffic)) - computation, sum(each.edge * seconds(each) for each in traffic))

        # The next micro-batch hides the end of an earlier one's reduction.
        earlier_backward = max(sum(each.earlier_backward for each in traffic) - backward, 0)
        repeated = exposed(lambda each: each.later_forward, forward) + earlier_backward
        once = exposed(lambda each: each.first_forward, forward) + exposed(lambda each: each.last_backward, backward)
        return once + (self.work.accumulation - 1) * repeated

    def _replica_traffic(self, pool: _Pool) -> _Traffic:
        work, (sharding, same_share) = self.work, pool.copies
        gather = sharding.pass_seconds((pool.weights if pool.stage == 3 else pool.trained) * work.weight_size)
        scatter = sharding.pass_seconds(pool.trained * work.gradient_size)
        all_reduce = 2 * same_share.pass_seconds(pool.trained * work.gradient_size / sharding.ranks)
        every_pass = gather * (pool.stage == 3)
        return _Traffic(
            first_forward=gather,
            later_forward=every_pass,
            earlier_backward=every_pass + scatter * (pool.stage > 1),
            last_backward=every_pass + scatter + all_reduce,
            edge=max(pool.embeddings / pool.trained, 1 / (self.held.layers.total() + 2)),
        )
