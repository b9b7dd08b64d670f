"""The decoder's whole tensors, and how a layout divides them. Nothing here imports Paddle."""

import math
from dataclasses import dataclass

from paddletrainer.distributed.layout import Layout, divisors
from paddletrainer.models.config import DecoderConfig

__all__ = [
    "EMBEDDING",
    "HEAD",
    "Projection",
    "flops_per_token",
    "layout_problems",
    "logits_at_once",
    "projection_shapes",
    "projections",
    "share",
    "stage_layers",
    "whole_shapes",
]

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Projection:
    """One matrix product of a layer, which may compute several whole tensors side by side."""

    inputs: int
    #: The whole tensors, by their path in the layer, and the widths of their sections. Each section is split evenly
    #: over a tensor group.
    parts: dict[str, tuple[int, ...]]
    bias: bool


def projections(config: DecoderConfig) -> dict[str, Projection]:
    hidden, inner = config.hidden_size, config.intermediate_size
    queries, keys = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim
    qkv: dict[str, Shape] = {"self_attn.q_proj": (queries,), "self_attn.k_proj": (keys,), "self_attn.v_proj": (keys,)}
    if config.joint_qkv:
        qkv = {"self_attn.qkv_proj": (queries, keys, keys)}
    gate: dict[str, Shape] = {"mlp.gate_proj": (inner,)} if config.activation == "swiglu" else {}
    return {
        "qkv": Projection(hidden, qkv, config.qkv_bias),
        "output": Projection(queries, {"self_attn.o_proj": (hidden,)}, config.output_bias),
        "up": Projection(hidden, gate | {"mlp.up_proj": (inner,)}, config.mlp_bias),
        "down": Projection(inner, {"mlp.down_proj": (hidden,)}, config.mlp_bias),
    }


def projection_shapes(config: DecoderConfig) -> dict[str, tuple[int, int]]:
    """[in, out] of every projection that an adapter can cover, by its path, as in `model.layers.0.mlp.up_proj`."""
    in_a_layer = {
        part: (projection.inputs, sum(sections))
        for projection in projections(config).values()
        for part, sections in projection.parts.items()
    }
    layers = range(config.num_hidden_layers)
    return {f"model.layers.{layer}.{part}": shape for layer in layers for part, shape in in_a_layer.items()}


def whole_shapes(config: DecoderConfig) -> dict[str, Shape]:
    """Every tensor of the model, a tied one once. Projections are [in, out], and the head is [vocabulary, hidden]."""
    shapes: dict[str, Shape] = {EMBEDDING: (config.vocab_size, config.hidden_size)}
    if config.rope is None:
        shapes["model.embed_positions.weight"] = (config.max_position_embeddings, config.hidden_size)
    in_a_layer = _layer_shapes(config)
    for layer in range(config.num_hidden_layers):
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in in_a_layer.items()}
    shapes |= _norm_shapes("model.norm", config)
    return shapes if config.tie_word_embeddings else shapes | {HEAD: shapes[EMBEDDING]}


def share(size: int, rank: int, ranks: int) -> range:
    """A rank's stretch of `size` items. Stretches differ in length by one at most."""
    return range(size * rank // ranks, size * (rank + 1) // ranks)


def stage_layers(config: DecoderConfig, stage: int, stages: int) -> range:
    """The layers of a pipeline stage. The last stage, which also runs the head, never has one of the spare ones."""
    rest = share(config.num_hidden_layers, stages - 1 - stage, stages)
    return range(config.num_hidden_layers - rest.stop, config.num_hidden_layers - rest.start)


def logits_at_once(rows: int, hidden_size: int, on_cpu: bool) -> int:
    """The size of a chunk of the loss. Within bounds it is that of the head's weight, which each chunk has to read."""
    least, most = (2**22, 2**25) if on_cpu else (2**25, 2**27)
    return min(max(rows * hidden_size, least), most)


def layout_problems(config: DecoderConfig, layout: Layout) -> list[str]:
    """Why the model cannot be divided as `layout` asks, if it cannot."""
    problems = []
    if config.num_key_value_heads % layout.tensor:
        problems.append(
            f"tensor_parallel_degree is {layout.tensor}, but it must divide the model's {config.num_attention_heads} "
            f"attention heads and {config.num_key_value_heads} key-value heads. "
            f"Use {divisors(config.num_key_value_heads)}."
        )
    if layout.pipeline * layout.virtual_stages > config.num_hidden_layers:
        asked = f"pipeline_parallel_degree is {layout.pipeline}"
        if layout.virtual_stages > 1:
            asked = f"pipeline_parallel_degree times virtual_pp_degree is {layout.pipeline} x {layout.virtual_stages}"
        problems.append(
            f"{asked}, but each stage needs a layer and the model has {config.num_hidden_layers}. "
            f"Use at most {config.num_hidden_layers} stages."
        )
    return problems


def flops_per_token(config: DecoderConfig, length: int, trains_weights: bool = True) -> float:
    """The arithmetic of one forward and backward pass, per token of a causal row, without recomputation."""
    weights = sum(map(math.prod, projection_shapes(config).values())) + config.vocab_size * config.hidden_size
    windows = (min(config.window(layer) or length, length) for layer in range(config.num_hidden_layers))
    keys_seen = sum(window - window * (window - 1) / (2 * length) for window in windows)
    return (6 if trains_weights else 4) * weights + 12 * config.num_attention_heads * config.head_dim * keys_seen


def _layer_shapes(config: DecoderConfig) -> dict[str, Shape]:
    shapes = _norm_shapes("input_layernorm", config) | _norm_shapes("post_attention_layernorm", config)
    if config.qk_norm:
        shapes |= {"self_attn.q_norm.weight": (config.head_dim,), "self_attn.k_norm.weight": (config.head_dim,)}
    for projection in projections(config).values():
        for part, sections in projection.parts.items():
            shapes[f"{part}.weight"] = (projection.inputs, sum(sections))
            if projection.bias:
                shapes[f"{part}.bias"] = (sum(sections),)
    return shapes


def _norm_shapes(path: str, config: DecoderConfig) -> dict[str, Shape]:
    kinds = ("weight", "bias") if config.layer_norm else ("weight",)
    return {f"{path}.{kind}": (config.hidden_size,) for kind in kinds}
