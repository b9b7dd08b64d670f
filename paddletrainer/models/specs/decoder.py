"""The specs of the decoder: its MLP block, its layers, its heads, and the whole model."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from paddletrainer.distributed.layout import Layout
from paddletrainer.distributed.shard import Box
from paddletrainer.models.specs.parts import EmbeddingSpec, LinearSpec, NormSpec, PartSpec, PassSizes, Share, share_of


@dataclass(frozen=True)
class MLPSpec(PartSpec):
    """Two matrix products with an activation between them. If that has a gate, the first computes it too."""

    hidden_size: int
    width: int
    activation: str = "swiglu"
    bias: bool = False
    #: The family keeps the gate and the up projection as one tensor.
    joint_gate_up: bool = False

    def children(self) -> dict[str, PartSpec]:
        down = LinearSpec(self.width, {"down_proj": (self.hidden_size,)}, self.bias, row_parallel=True)
        return {"up_proj": self._up(), "down_proj": down}

    def kept_bytes(self, sizes: PassSizes, layout: Layout) -> int:
        return super().kept_bytes(sizes, layout) + self._up_bytes(sizes, layout)

    def working_bytes(self, sizes: PassSizes, layout: Layout) -> int:
        # The gradients of the activation's input and output exist together. SwiGLU's output is half as wide.
        # An accelerator has no fused GeGLU, so it also holds each step of that, with its gradient.
        halves = 4 if sizes.on_cpu else {"swiglu": 3, "geglu": 9}.get(self.activation, 4)
        return halves * self._up_bytes(sizes, layout) // 2

    def _up(self) -> LinearSpec:
        if self.joint_gate_up:
            return LinearSpec(self.hidden_size, {"gate_up_proj": (self.width, self.width)}, self.bias)
        names = ("gate_proj", "up_proj") if self.activation in ("swiglu", "geglu") else ("up_proj",)
        return LinearSpec(self.hidden_size, dict.fromkeys(names, (self.width,)), self.bias)

    def _up_bytes(self, sizes: PassSizes, layout: Layout) -> int:
        return sizes.tokens * sizes.product_size * math.ceil(self._up().outputs / layout.tensor)


class Branch(NamedTuple):
    """The attribute names of a layer's block, and of the norms of its input and perhaps of its result."""

    norm: str
    block: str
    norm_after: str | None = None


@dataclass(frozen=True)
class LayerSpec(PartSpec):
    """The mixer, such as attention, and then the feed-forward block each add their result to the hidden state."""

    mixer: PartSpec
    feed_forward: PartSpec
    norm: NormSpec
    #: The rate of dropout on both results.
    dropout: float = 0.0
    mixer_name: str = "self_attn"
    #: Whether each block's result is normalised too, as in Gemma.
    norms_after: bool = False

    def branches(self) -> tuple[Branch, Branch]:
        """Return the mixer's branch and that of the feed-forward block."""
        if not self.norms_after:
            return Branch("input_layernorm", self.mixer_name), Branch("post_attention_layernorm", "mlp")
        return (
            Branch("input_layernorm", self.mixer_name, "post_attention_layernorm"),
            Branch("pre_feedforward_layernorm", "mlp", "post_feedforward_layernorm"),
        )

    def children(self) -> dict[str, PartSpec]:
        blocks = {self.mixer_name: self.mixer, "mlp": self.feed_forward}
        return {name: blocks.get(name, self.norm) for branch in self.branches() for name in branch if name}

    def input_bytes(self, sizes: PassSizes, layout: Layout) -> int:
        """Return the size of one hidden state, which is all that the layer keeps under `recompute`."""
        ranks = layout.tensor if layout.sequence_parallel else 1
        return sizes.tokens * (sizes.weight_size * self.norm.width // ranks)

    def kept_bytes(self, sizes: PassSizes, layout: Layout) -> int:
        """The norms keep their inputs. The blocks' inputs are kept under sharding stage 3, and otherwise recomputed."""
        per_branch = self.input_bytes(sizes, layout) + self._inner_norm_bytes(sizes, layout)
        return super().kept_bytes(sizes, layout) + 2 * per_branch

    def dropped_bytes(self, part: str | None, sizes: PassSizes, layout: Layout) -> int:
        """Return how much of `kept_bytes` is saved by recomputing `part`, which is a granularity or None."""
        if part == "full":
            return self.kept_bytes(sizes, layout) - self.input_bytes(sizes, layout)
        if part == "full_attn":
            return self.mixer.kept_bytes(sizes, layout) + self._inner_norm_bytes(sizes, layout)
        return self.mixer.score_bytes(sizes, layout) if part else 0

    def working_bytes(self, sizes: PassSizes, layout: Layout) -> int:
        return super().working_bytes(sizes, layout) + 2 * self.input_bytes(sizes, layout)

    def _inner_norm_bytes(self, sizes: PassSizes, layout: Layout) -> int:
        """Return what the norms of one branch keep, apart from the branch's input."""
        return self._norm_output_bytes(sizes, layout) + self.norms_after * self.input_bytes(sizes, layout)

    def _norm_output_bytes(self, sizes: PassSizes, layout: Layout) -> int:
        # A product that overlaps its traffic keeps only this rank's tokens.
        ranks = layout.tensor if layout.sequence_parallel and not (sizes.on_cpu or sizes.lora_rank) else 1
        return sizes.tokens * sizes.product_size * self.norm.width * (layout.sharding_stage == 3) // ranks


def logits_at_once(rows: int, hidden_size: int, on_cpu: bool) -> int:
    """Return the size of a chunk of logits. Within bounds it is that of the head's weight, which each chunk reads."""
    least, most = (2**22, 2**25) if on_cpu else (2**25, 2**27)
    return min(max(rows * hidden_size, least), most)


@dataclass(frozen=True)
class HeadSpec(EmbeddingSpec):
    """The language model head. Its weight is [vocabulary, hidden] and is split like the token embedding."""

    tied: bool

    def parameters(self, path: str, share: Share) -> dict[str, list[Box]]:
        return super().parameters("model.embed_tokens" if self.tied else path, share)

    def flops(self, length: int, per_weight: int) -> float:
        return per_weight * self.rows * self.width

    def working_bytes(self, sizes: PassSizes, layout: Layout) -> int:
        """The head needs the last hidden states, one chunk of logits, and its gradient, which it sums in float32."""
        rows = math.ceil(self.rows / layout.tensor)
        logits = min(sizes.tokens * rows, logits_at_once(rows, self.width, sizes.on_cpu))
        trained = 0 if sizes.lora_rank else rows * self.width
        chunk = 4 * (logits + trained)
        if sizes.product_size == 2:
            # The logits exist in both 16 and 32 bits, beside the earlier chunks' sum. At the end that sum is cast.
            earlier = 4 * trained * (logits < sizes.tokens * rows)
            chunk = max(6 * logits + earlier, 2 * logits + 4 * trained, 6 * trained)
        return (4 + 2 * sizes.product_size) * sizes.tokens * self.width + sizes.cast_size * rows * self.width + chunk


@dataclass(frozen=True)
class ScoreSpec(PartSpec):
    """A classifier's head. Its weight is [labels, hidden], and is not split. It runs once a sample, at no real cost."""

    labels: int
    width: int

    def parameters(self, path: str, share: Share) -> dict[str, list[Box]]:
        return {"weight": [Box.whole(f"{path}.weight", (self.labels, self.width))]}


@dataclass(frozen=True)
class ModelSpec(PartSpec):
    """A whole model, or the parts of it that one pipeline rank holds."""

    #: The tables "embed_tokens" and, for a model that learns its positions, "embed_positions".
    embeddings: dict[str, EmbeddingSpec]
    layers: dict[int, LayerSpec]
    norm: NormSpec | None
    head: PartSpec | None
    #: The rate of dropout on the embeddings.
    dropout: float = 0.0

    def children(self) -> dict[str, PartSpec]:
        parts: dict[str, PartSpec | None] = {f"model.{name}": table for name, table in self.embeddings.items()}
        parts |= {f"model.layers.{index}": layer for index, layer in self.layers.items()}
        parts |= {"model.norm": self.norm, "score" if isinstance(self.head, ScoreSpec) else "lm_head": self.head}
        return {path: part for path, part in parts.items() if part}

    def stages(self, layout: Layout, pipeline_rank: int) -> dict[int, range]:
        """Return a rank's stages with the indices of their layers. The last stage runs the head, so it has fewest."""
        count, total = layout.pipeline * layout.virtual_stages, len(self.layers)
        mirrored = {i: share_of(count - 1 - i, count)(total) for i in range(pipeline_rank, count, layout.pipeline)}
        return {stage: range(total - layers.stop, total - layers.start) for stage, layers in mirrored.items()}

    def held_by(self, layout: Layout, pipeline_rank: int) -> "ModelSpec":
        layers = {index: self.layers[index] for stage in self.stages(layout, pipeline_rank).values() for index in stage}
        norm, head = (self.norm, self.head) if pipeline_rank == layout.pipeline - 1 else (None, None)
        return ModelSpec(self.embeddings if pipeline_rank == 0 else {}, layers, norm, head, self.dropout)

    def layout_problems(self, layout: Layout) -> list[str]:
        asked, layers = f"pipeline_parallel_degree is {layout.pipeline}", len(self.layers)
        if layout.virtual_stages > 1:
            asked = f"pipeline_parallel_degree times virtual_pp_degree is {layout.pipeline} x {layout.virtual_stages}"
        problem = f"{asked}, but each stage needs a layer and the model has {layers}. Use at most {layers} stages."
        parts = dict.fromkeys(self.children().values())  # Equal layers are asked only once.
        problems = [*dict.fromkeys(text for part in parts for text in part.layout_problems(layout))]
        return problems + ([problem] if layout.pipeline * layout.virtual_stages > layers else [])
