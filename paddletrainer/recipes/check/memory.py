"""The device memory of a run, estimated from the model's spec. docs/check.md says how good the estimate is."""

import functools
import math
from dataclasses import dataclass, field, fields, replace
from typing import Any

from paddletrainer.distributed.layout import Layout
from paddletrainer.models import DecoderConfig
from paddletrainer.models.specs.decoder import ModelSpec
from paddletrainer.models.specs.parts import PassSizes
from paddletrainer.models.specs.recompute import RecomputePlan, activation_bytes
from paddletrainer.optimization.catalog import OPTIMIZERS, OptimizerSpec
from paddletrainer.recipes.check.adapters import AdapterParts
from paddletrainer.recipes.check.pipeline_ranks import PipelineRank, PipelineRanks, Unit
from paddletrainer.recipes.check.quantized import dequantizing_bytes
from paddletrainer.recipes.check.weights import Compression, Tally, Weights, layer_weights, sharding_ranks

# The weights in a piece of offloaded state. The engine's own constant cannot be imported without Paddle.
_OFFLOADED_PIECE = 2**26


@dataclass(frozen=True)
class Workload(PassSizes):
    """Everything that decides the memory of a run, apart from the layout. `tokens` are those of a whole micro-batch."""

    config: DecoderConfig
    accumulation: int = 1
    recompute: bool = False
    gradient_size: int = 4
    optimizer: OptimizerSpec = field(default=OPTIMIZERS["adamw"], hash=False)
    offloads_optimizer: bool = False
    recompute_plan: RecomputePlan = field(default_factory=RecomputePlan)
    adapter: AdapterParts | None = None
    #: Copies of a workload share this, since `check` makes one for each layout.
    pipeline_ranks: PipelineRanks = field(default=None, compare=False, repr=False)  # type: ignore[assignment]

    def __post_init__(self) -> None:
        ranks = self.pipeline_ranks or PipelineRanks(self.config.spec(), self.adapter)
        object.__setattr__(self, "pipeline_ranks", ranks)

    @property
    def spec(self) -> ModelSpec:
        return self.pipeline_ranks.model

    @property
    def plan(self) -> RecomputePlan | None:
        return self.recompute_plan if self.recompute else None

    @property
    def compression(self) -> Compression | None:
        return Compression(self.quantization, self.weight_size) if self.quantization else None

    def of_one_rank(self, layout: Layout) -> PassSizes:
        """Return the sizes for the tokens of one context rank."""
        sizes = {each.name: getattr(self, each.name) for each in fields(PassSizes)}
        sizes["tokens"] = math.ceil(self.tokens / layout.context)
        return PassSizes(**sizes)


@dataclass(frozen=True)
class Memory:
    """The bytes of one rank. `buffers` is the further memory that communication and the update need at the peak."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    buffers: int

    @property
    def total(self) -> int:
        return sum(vars(self).values())


def within_layers(layout: Layout, stage: int = 0) -> Layout:
    """Keep only the axes that divide a layer's work. Layouts that differ in the others then share cached figures."""
    degrees: dict[str, Any] = {"tensor": layout.tensor, "context": layout.context, "expert": layout.expert}
    return Layout(**degrees, sequence_parallel=layout.sequence_parallel, sharding_stage=stage)


def fullest_rank(work: Workload, layout: Layout) -> Memory:
    ranks = (_rank(work, layout, rank) for rank in work.pipeline_ranks.distinct(layout, work.plan))
    return max(ranks, key=lambda memory: memory.total)


def host_bytes(work: Workload, layout: Layout) -> int:
    """Return the most host memory that a rank needs for the optimizer state and the inputs that it offloads."""
    plan = replace(work.recompute_plan, offloads_inputs=False)
    resident = replace(work, offloads_optimizer=False, recompute_plan=plan)

    def offloaded(rank: PipelineRank) -> int:
        state = _rank(resident, layout, rank).optimizer if work.offloads_optimizer else 0
        inputs = _layer_activations(resident, layout, rank)[0] - _layer_activations(work, layout, rank)[0]
        return state + round(inputs * _micro_batches_in_flight(work, layout, rank.index))

    return max(map(offloaded, work.pipeline_ranks.distinct(layout, work.plan))) if resident != work else 0


def _rank(work: Workload, layout: Layout, rank: PipelineRank) -> Memory:
    base, trained = rank.weights(layout, 0, work.compression), rank.weights(layout, work.lora_rank)
    weights = gradients = updated = at_update = 0
    for frozen, tally, ranks in zip(base, trained, sharding_ranks(layout), strict=True):
        # Experts of which a sharding group holds only one copy are treated as under data parallel.
        stage = layout.sharding_stage if ranks > 1 else 0
        share = tally.share(ranks, stage)
        held = (tally, frozen) if work.lora_rank else (tally,)
        weights += sum(each.share(ranks, stage) if stage == 3 else each.total for each in held)
        gradients += (gradient_bytes := 4 * share if stage > 1 else work.gradient_size * tally.total)
        updated += share
        at_update += 6 * share - gradient_bytes if stage < 3 else 0
    # Each 16-bit weight has a float32 master weight.
    state_bytes, for_matrices = _optimizer_bytes(work, layout, rank)
    optimizer = round(updated * (state_bytes + (4 if work.weight_size == 2 else 0)))

    kept, in_layer = _layer_activations(work, layout, rank)
    sizes, trains_head = work.of_one_rank(layout), work.adapter and work.adapter.trains_head
    in_head = rank.ends.working_bytes(replace(sizes, lora_rank=0) if trains_head else sizes, layout)
    in_flight = _micro_batches_in_flight(work, layout, rank.index)
    all_kept, (for_head, for_layer) = round(kept * in_flight), _sharding_buffers(work, layout, rank)
    activations = all_kept + max(in_head, in_layer)
    # The peak is at one of three moments. The first is the start of a backward pass, in the head or the last layer.
    at_start = all_kept + max(in_head + for_head, in_layer + for_layer)
    # The second is its end, when the embedding's new gradient is cast or added to the sum.
    is_cast = work.product_size == 2 and (work.gradient_size == 4 or layout.sharding_stage > 1)
    at_end = round(kept * (in_flight - 1)) + (6 if is_cast else work.weight_size) * trained.common.largest
    # The third is the update, which needs float32 copies of 16-bit gradients.
    at_update = at_update + 2 * trained.largest if work.gradient_size == 2 and at_update else 0
    if work.offloads_optimizer:
        optimizer, at_update = 0, at_update + _fetched_state(work, layout, rank, optimizer, updated)
    peak = max(at_start, at_end + for_layer, at_update + for_matrices)
    return Memory(work.weight_size * weights, gradients, optimizer, activations, peak - activations)


def _optimizer_bytes(work: Workload, layout: Layout, rank: PipelineRank) -> tuple[float, int]:
    """Return the mean size of a trained weight's state, and the memory that the update needs for whole matrices."""
    spec = work.optimizer
    if spec.matrix_state_bytes is None or not (trained := rank.weights(layout, work.lora_rank).total):
        return spec.state_bytes, 0
    key = layout.expert, work.lora_rank
    in_layers = sum(layer_weights(layer, layout.tensor, *key).total * count for layer, count in rank.layers.items())
    largest = max((layer_weights(layer, 1, *key).largest for layer in rank.layers), default=0)
    saved = (spec.state_bytes - spec.matrix_state_bytes) * in_layers / trained
    return spec.state_bytes - saved, 4 * spec.matrix_copies * largest


def _fetched_state(work: Workload, layout: Layout, rank: PipelineRank, state: int, updated: int) -> int:
    """Return how much of the offloaded `state` of `updated` weights is on the device: a piece and its neighbours."""
    if not (work.optimizer.offloads_in_pieces and updated):
        return state
    key = layout.tensor, layout.expert, work.lora_rank
    in_layer = max((layer_weights(layer, *key).largest for layer in rank.layers), default=0) // layout.sharding
    largest = rank.weights(layout, work.lora_rank).largest // layout.sharding
    pieces = max(largest, _OFFLOADED_PIECE) + 2 * max(in_layer, _OFFLOADED_PIECE)
    return min(state, state * pieces // updated)


def _layer_activations(work: Workload, layout: Layout, rank: PipelineRank) -> tuple[int, int]:
    """Return what a micro-batch keeps, and the most that its backward pass needs on top of that."""
    sizes, within_layer = work.of_one_rank(layout), within_layers(layout, stage=3 * (layout.sharding_stage == 3))
    units = [(*_unit_bytes(unit, sizes, within_layer), count) for unit, count in rank.units(work.plan).items()]
    kept, working = sum(kept * count for kept, _, count in units), max(working for _, working, _ in units)
    working += max(dequantizing_bytes(layer, sizes, within_layer) for layer in rank.layers)
    offloaded = [(unit, n) for unit, n in rank.units(work.plan).items() if work.recompute_plan.offloads(unit.part)]
    if offloaded and not work.on_cpu:
        # The last input of each stage stays on the device, and one more is on its way back.
        size = offloaded[0][0].layers[0].input_bytes(sizes, within_layer)
        parked = max(sum(count for _, count in offloaded) - layout.virtual_stages, 0)
        return kept - size * parked, working + size * (parked > 0)
    return kept, working


@functools.lru_cache(4096)
def _unit_bytes(unit: Unit, sizes: PassSizes, layout: Layout) -> tuple[int, int]:
    plan = RecomputePlan(unit.part, num_layers=len(unit.layers)) if unit.part else None
    return activation_bytes(dict(enumerate(unit.layers)), [range(len(unit.layers))], plan, sizes, layout)


def _sharding_buffers(work: Workload, layout: Layout, rank: PipelineRank) -> tuple[int, int]:
    """Count the whole weights and gradients that stages 2 and 3 hold in the head's backward pass, and in a layer's."""
    if layout.sharding_stage < 2:
        return 0, 0

    def sharded(weights: Weights) -> Tally:
        return Tally.of((each, 1) for each, ranks in zip(weights, sharding_ranks(layout), strict=True) if ranks > 1)

    base, trained = sharded(rank.weights(layout, 0, work.compression)), sharded(rank.weights(layout, work.lora_rank))
    key = layout.tensor, layout.expert, 0, work.compression
    largest_layer = max(sharded(layer_weights(layer, *key)).total for layer in rank.layers)
    # Stage 3 has gathered the head, and both stages hold the whole gradient of its bucket.
    weight_size = work.weight_size * (layout.sharding_stage == 3)
    for_head = weight_size * base.largest + work.gradient_size * trained.largest
    if work.on_cpu:
        return for_head, for_head
    # An accelerator fetches each layer while the one after it runs, and fills a bucket while another is reduced.
    next_bucket = min(largest_layer, trained.total // 6) + trained.largest // layout.sharding
    fetched = weight_size * largest_layer
    return for_head + fetched, for_head + 2 * fetched + work.gradient_size * next_bucket


def _micro_batches_in_flight(work: Workload, layout: Layout, pipeline_rank: int) -> float:
    """Count the micro-batches that have gone forward through this rank's layers and not yet backward."""
    later, virtual = layout.pipeline - 1 - pipeline_rank, layout.virtual_stages
    if virtual == 1:
        return min(later + 1, work.accumulation)
    return min((2 * later + (virtual - 1) * layout.pipeline + 1) / virtual, max(work.accumulation, layout.pipeline))
