"""The device memory of a run, counted from the shapes of the model. docs/check.md says how good the count is."""

import heapq
from collections.abc import Iterator
from dataclasses import astuple, dataclass

from paddletrainer.distributed.layout import Layout
from paddletrainer.models import DecoderConfig, shapes

__all__ = ["Memory", "Workload", "fullest_rank"]

# It follows the engine's stage 3, which cannot be imported without Paddle.
LARGEST_UNSLICED = 1024


@dataclass(frozen=True)
class Workload:
    """All but the layout that decides a run's memory. Sizes are in bytes."""

    config: DecoderConfig
    tokens: int
    """In one micro-batch."""
    length: int
    """Of the longest sample."""
    accumulation: int = 1
    recompute: bool = False
    lora_rank: int = 0
    weight_size: int = 4
    gradient_size: int = 4
    product_size: int = 4
    on_cpu: bool = False


@dataclass(frozen=True)
class Memory:
    """Bytes of one rank. `buffers` is what communication and the update need beyond the others at the peak."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    buffers: int

    @property
    def total(self) -> int:
        return sum(astuple(self))


def fullest_rank(work: Workload, layout: Layout) -> Memory:
    return max((_rank(work, layout, rank) for rank in range(layout.pipeline)), key=lambda memory: memory.total)


def _rank(work: Workload, layout: Layout, pipeline_rank: int) -> Memory:
    stage, count = layout.sharding_stage, layout.pipeline * layout.virtual_stages
    stages = range(pipeline_rank, count, layout.pipeline)
    layers = sum(len(shapes.stage_layers(work.config, each, count)) for each in stages)
    is_first, is_last = 0 in stages, count - 1 in stages
    base = [*_layer(work.config, layout.tensor)] * layers + [*_ends(work.config, layout.tensor, is_first, is_last)]
    adapters = [*_adapters(work.config, layout.tensor, work.lora_rank)] * layers
    trained = adapters or base

    updated = _sliced(trained, layout) if stage == 3 else _owned(trained, layout.sharding)
    weights = _sliced(base + adapters, layout) if stage == 3 else sum(base + adapters)
    gradients = 4 * updated if stage > 1 else work.gradient_size * sum(trained)
    # Two moments, and a float32 master of each 16-bit weight.
    optimizer = updated * (12 if work.weight_size == 2 else 8)

    kept, in_one_layer = _activations(work, layout)
    activations = round(kept * layers * _passes_under_way(work, layout, pipeline_rank))
    activations += max(in_one_layer, _head(work, layout) if is_last else 0)
    if work.product_size < work.weight_size and not work.recompute:
        activations += work.product_size * sum(base)  # the weights are cast for each pass, and kept for its gradient
    # A gradient is copied whole to be reduced or cast, and stage 3 gathers a whole weight.
    passing = work.gradient_size * max(trained) * (stage > 1 or work.product_size == 2)
    passing += work.weight_size * max(base) * (stage == 3)
    widened = 4 * updated if work.gradient_size == 2 and stage < 2 else 0
    return Memory(work.weight_size * weights, gradients, optimizer, activations, max(passing, widened - activations))


def _layer(config: DecoderConfig, tensor: int) -> Iterator[int]:
    """The sizes of one layer's parameters on the fullest tensor rank. Fused projections are one parameter."""
    for inputs, outputs, projection in _projections(config, tensor):
        yield inputs * outputs
        yield from [outputs] * projection.bias
    yield from _norm(config) * 2 + [config.head_dim] * 2 * config.qk_norm


def _adapters(config: DecoderConfig, tensor: int, rank: int) -> Iterator[int]:
    for inputs, outputs, projection in _projections(config, tensor) if rank else ():
        yield from (inputs * rank * len(projection.parts), rank * outputs)


def _projections(config: DecoderConfig, tensor: int) -> Iterator[tuple[int, int, shapes.Projection]]:
    for name, projection in shapes.projections(config).items():
        sections = [width for part in projection.parts.values() for width in part]
        if name in ("output", "down"):
            yield _share(projection.inputs, tensor), sum(sections), projection
        else:
            yield projection.inputs, sum(_share(width, tensor) for width in sections), projection


def _ends(config: DecoderConfig, tensor: int, is_first: bool, is_last: bool) -> Iterator[int]:
    table = _share(config.vocab_size, tensor) * config.hidden_size
    yield from [table] * (is_first + is_last - (is_first and is_last and config.tie_word_embeddings))
    if is_first and config.rope is None:
        yield _share(config.max_position_embeddings, tensor) * config.hidden_size
    yield from _norm(config) * is_last


def _norm(config: DecoderConfig) -> list[int]:
    return [config.hidden_size] * (1 + config.layer_norm)


def _owned(sizes: list[int], ranks: int) -> int:
    """Stages 1 and 2 give each parameter whole, the largest first, to the rank that has least so far."""
    loads = [0] * min(ranks, len(sizes))
    for size in sorted(sizes, reverse=True):
        heapq.heapreplace(loads, loads[0] + size)
    return max(loads)


def _sliced(sizes: list[int], layout: Layout) -> int:
    return sum(_share(size, layout.sharding) if size > LARGEST_UNSLICED else size for size in sizes)


def _activations(work: Workload, layout: Layout) -> tuple[int, int]:
    """What a layer keeps of a micro-batch for the backward pass, and what that pass makes while in the layer."""
    config, tensor = work.config, layout.tensor
    widths = {
        name: _share(sum(map(sum, each.parts.values())), tensor) for name, each in shapes.projections(config).items()
    }
    queries = config.num_attention_heads * config.head_dim // tensor
    stream = work.weight_size * config.hidden_size // (tensor if layout.sequence_parallel else 1)
    # Beside the inputs of the two norms: q, k and v, again if they are normalised; the heads; the MLP's width.
    channels = widths["qkv"] * (1 + config.qk_norm) + queries + widths["up"]
    if layout.sharding_stage == 3:  # elsewhere the norms' outputs are made again
        channels += 2 * config.hidden_size
    per_token = 2 * stream + work.product_size * channels
    if work.product_size == 4 and not work.on_cpu:  # fused attention needs 16 bits, and the plain one keeps its scores
        per_token += 4 * config.num_attention_heads // tensor * work.length
    whole = work.tokens * per_token + work.product_size * _kept_by_adapters(work, tensor)
    backward = 2 * work.tokens * (stream + work.product_size * widths["up"])
    return (work.tokens * stream, backward + whole) if work.recompute else (whole, backward)


def _kept_by_adapters(work: Workload, tensor: int) -> int:
    """Each adapter keeps `x @ A`, its B spread over a fused projection, and under tensor parallel a copy of A."""
    return sum(
        work.lora_rank * len(projection.parts) * (work.tokens + outputs + inputs * (tensor > 1))
        for inputs, outputs, projection in _projections(work.config, tensor)
    )


def _passes_under_way(work: Workload, layout: Layout, pipeline_rank: int) -> float:
    """The micro-batches that have gone forward through this rank's layers and not yet back."""
    later, virtual = layout.pipeline - 1 - pipeline_rank, layout.virtual_stages
    if virtual == 1:
        return min(later + 1, work.accumulation)
    return min((2 * later + (virtual - 1) * layout.pipeline + 1) / virtual, max(work.accumulation, layout.pipeline))


def _head(work: Workload, layout: Layout) -> int:
    """The last hidden states, one chunk of logits, and the head's gradient, which is summed in float32."""
    config, rows = work.config, _share(work.config.vocab_size, layout.tensor)
    logits = min(work.tokens * rows, shapes.logits_at_once(rows, config.hidden_size, work.on_cpu))
    gradient = 0 if work.lora_rank else 4 * rows * config.hidden_size
    return 12 * work.tokens * config.hidden_size + logits * (4 if work.product_size == 4 else 6) + gradient


def _share(size: int, ranks: int) -> int:
    return -(-size // ranks)
