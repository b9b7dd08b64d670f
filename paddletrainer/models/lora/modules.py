"""Finds the modules that a LoRA setting names, by our paths or by those of transformers and PaddleNLP."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping

from paddletrainer.distributed.shard import Box
from paddletrainer.errors import UserError
from paddletrainer.io.tensor_maps import listed
from paddletrainer.models import families
from paddletrainer.models.config import DecoderConfig
from paddletrainer.models.specs.quantization import Quantization
from paddletrainer.models.weights import shapes, untrained

EMBEDDING, HEAD, SCORE = "model.embed_tokens", "lm_head", "score"
MAGNITUDE = "lora_magnitude_vector"
#: The names of an adapter's own tensors end like this. Its other tensors take the place of the base's.
FACTORS = (".lora_A", ".lora_B", ".start_A", ".start_B", f".{MAGNITUDE}")


def all_modules(config: DecoderConfig) -> list[str]:
    """Return the path of every part that holds weights. A tied head is one too."""
    names = [*shapes.whole_shapes(config), *([shapes.HEAD] if has_tied_head(config) else [])]
    paths = dict.fromkeys(path for name in names for path in enclosing(name))
    return [path for path in paths if path not in ("model", "model.layers")]


def has_tied_head(config: DecoderConfig) -> bool:
    return config.tie_word_embeddings and not config.classifier


def enclosing(name: str) -> Iterator[str]:
    """Yield the paths of the modules around a tensor or a module, from the outside in."""
    return (name[: dot.start()] for dot in re.finditer(r"\.", name))


def is_inside(name: str, modules: Collection[str]) -> bool:
    return name in modules or any(path in modules for path in enclosing(name))


def spellings(paths: Iterable[str], config: DecoderConfig) -> dict[str, str]:
    """Map each name that a library has for one of `paths` to that path."""
    family = families.FAMILIES[config.model_type]
    known: dict[str, str] = {}
    for path in paths:
        names = [path, family.hugging_face.stored(path), family.paddlenlp.stored(path)]
        if config.is_multimodal and path.startswith("model."):
            names += [untrained.nested_name(path, prefix) for prefix in untrained.TEXT_PREFIXES]
        known |= dict.fromkeys(names, path)
    return known


def matches(setting: str, pattern: str, known: Mapping[str, str]) -> list[str]:
    """Return the paths of which `pattern` matches a whole name, or the end of one after a dot."""
    if pattern in known:
        return [known[pattern]]
    try:
        expression = re.compile(rf"(?:.*\.)?(?:{pattern})")
    except re.error as error:
        raise UserError(f'{setting} holds "{pattern}", which is not a regular expression: {error}.') from None
    return [known[name] for name in filter(expression.fullmatch, known)]


def last_words(paths: Iterable[str]) -> str:
    """List the names by which a user would choose among `paths`."""
    words = dict.fromkeys(path.rpartition(".")[2] for path in paths)
    return ", ".join(word for word in words if not word.isdigit())


def partly_covered(modules: Collection[str], config: DecoderConfig) -> Iterator[list[str]]:
    """Yield the whole tensors of each fused parameter, such as q, k and v, of which `modules` hold only some."""
    for path, part in config.spec().walk() if modules else ():
        for boxes in part.parameters(path, range).values():
            if len({is_inside(box.name, modules) for box in boxes}) > 1:
                yield [*dict.fromkeys(box.name for box in boxes)]


def check_not_quantized(names: Iterable[str], config: DecoderConfig, quantization: Quantization | None) -> None:
    """Refuse an adapter that would hold the whole of a quantized weight."""
    projections = shapes.projection_shapes(config) if quantization else {}
    if quantized := [name for name in names if name.removesuffix(".weight") in projections]:
        raise UserError(
            f"The adapter holds all of {listed(quantized, 3)}, but the projections are quantized "
            f"({quantization}). Leave them out of modules_to_save, or remove weight_quantize_algo."
        )


def magnitude_boxes(of_b: Iterable[Box]) -> list[Box]:
    """Return the blocks of DoRA's magnitudes, of which there is one for each column of the factor B."""
    return [
        Box(b.name.replace("lora_B", MAGNITUDE), b.whole_shape[1:], b.offset[1:], b.shape[1:], b.local_offset[1:])
        for b in of_b
    ]


def of_all_experts(path: str) -> str:
    """Return the path of a routed expert's projection without the expert's index. Other paths stay as they are."""
    return re.sub(r"\.experts\.\d+\.", ".experts.", path)


def is_routed(path: str) -> bool:
    return of_all_experts(path) != path
