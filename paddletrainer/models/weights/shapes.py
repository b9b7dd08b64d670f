"""The names and shapes of a model's whole tensors, which are neither fused nor split over ranks."""

from paddletrainer.models.config import DecoderConfig
from paddletrainer.models.specs.experts import GroupedLinearSpec
from paddletrainer.models.specs.parts import LinearSpec

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
SCORE = "score.weight"


def whole_shapes(config: DecoderConfig) -> dict[str, tuple[int, ...]]:
    """Return every tensor, and a tied one only once. Projections are [in, out]. A head is [outputs, hidden]."""
    parameters = (boxes for path, part in config.spec().walk() for boxes in part.parameters(path, range).values())
    return {box.name: box.whole_shape for boxes in parameters for box in boxes}


def float32_tensors(config: DecoderConfig) -> set[str]:
    """Return the tensors that stay float32 in a 16-bit model. A spec lists them in `float32_parameters`."""
    return {
        box.name
        for path, part in config.spec().walk()
        for name in getattr(part, "float32_parameters", ())
        for box in part.parameters(path, range)[name]
    }


def projection_shapes(config: DecoderConfig) -> dict[str, tuple[int, int]]:
    """Return [in, out] of every projection that an adapter can cover, by a path like `model.layers.0.mlp.up_proj`."""
    linears = ((path, part) for path, part in config.spec().walk() if isinstance(part, LinearSpec | GroupedLinearSpec))
    return {name: (part.inputs, sum(sections)) for path, part in linears for name, sections in part.paths(path).items()}
