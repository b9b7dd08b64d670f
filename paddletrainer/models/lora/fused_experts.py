"""Converts adapters from and to peft's form for the fused experts of transformers 5.

There, a layer has two parameters, `gate_up_proj` and `down_proj`. The factor A of one is [experts * rank, inputs], and
B is [outputs, rank * experts]. Separate adapters on the gate and the up projection make one of twice the rank.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from paddletrainer.errors import UserError
from paddletrainer.models.lora.config import LoRAConfig
from paddletrainer.models.settings import SettingsReader
from paddletrainer.models.specs.experts import RoutedExpertsSpec

#: Peft reads only the fused form for these families. For the others it converts the form that transformers 4 needs.
ONLY_FUSED = ("qwen3_5_moe_text",)
_PARAMETERS = {"gate_proj": "gate_up_proj", "up_proj": "gate_up_proj", "down_proj": "down_proj"}
_SEPARATE = re.compile(r"(.*\.experts)\.\d+\.(\w+)(?:\.lora_[AB]\.weight)?")
# Peft wraps the experts once for each parameter that it adapts. Only the shapes tell which wrapper is which.
_FUSED_A = re.compile(r"(.*\.experts)(?:\.base_layer)?\.lora_A\.weight")
_GATE_UP = r".*\.gate_up_proj"

Tensors = Mapping[str, np.ndarray]


def with_fused_experts(stored: Tensors, experts: int) -> dict[str, np.ndarray]:
    """Return peft's tensors with the factors of each layer's experts fused."""
    tensors = {name: array for name, array in stored.items() if not _SEPARATE.fullmatch(name)}
    adapted = _adapted_parameters(stored)
    for path, parameter in adapted:
        names = [name for name, fused in _PARAMETERS.items() if fused == parameter]
        a, b = zip(*(_side_by_side(stored, f"{path}.{index}", names) for index in range(experts)), strict=True)
        wrapper = f"{path}.base_layer" if parameter != "down_proj" and (path, "down_proj") in adapted else path
        tensors[f"{wrapper}.lora_A.weight"] = np.concatenate(a)
        tensors[f"{wrapper}.lora_B.weight"] = np.stack(b, axis=2).reshape(len(b[0]), -1)
    return tensors


def fused_settings(targets: Iterable[str], rank: int, alpha: float) -> dict[str, Any]:
    """Return what `adapter_config.json` must say about the tensors of `with_fused_experts`."""
    # Peft matches the ends of names, so these fit a multimodal model too.
    names = [f"{path.removeprefix('model.')}.{parameter}" for path, parameter in _adapted_parameters(targets)]
    doubled = any(name.endswith("gate_up_proj") for name in names)
    patterns = {"rank_pattern": {_GATE_UP: 2 * rank}, "alpha_pattern": {_GATE_UP: 2 * alpha}}
    return ({"target_parameters": names} if names else {}) | (patterns if doubled else {})


def with_separate_experts(
    lora: LoRAConfig, stored: Tensors, settings: SettingsReader, experts: RoutedExpertsSpec
) -> tuple[LoRAConfig, Tensors]:
    """Return an equal adapter with factors for each projection of each expert.

    If the gate and the up projection share factors of a higher rank, all other factors are padded with zeros.
    """
    if not (fused := [match for name in stored if (match := _FUSED_A.fullmatch(name))]):
        return lora, stored
    settings.ignore(["target_parameters"])
    ranks, alphas = settings.section("rank_pattern"), settings.section("alpha_pattern")
    joint = replace(lora, r=ranks.count(_GATE_UP, lora.r), lora_alpha=alphas.number(_GATE_UP, lora.lora_alpha))
    ranks.refuse_the_rest()
    alphas.refuse_the_rest()
    if joint.scale != lora.scale or joint.r < lora.r:
        raise settings.error("rank_pattern", "The experts' scale must be that of the rest, and their rank no lower.")
    tensors = dict(stored)
    pairs: _Pairs = {}
    for match in fused:
        a, b = (tensors.pop(match[0].replace("lora_A", side), np.zeros(0)) for side in ("lora_A", "lora_B"))
        pairs |= _separate(match[1], np.asarray(a), np.asarray(b), experts)
    if joint.r == 2 * lora.r and (halves := _halves(pairs, lora.r)):
        joint, pairs = lora, halves
    for path, (a, b) in pairs.items():
        tensors |= {f"{path}.lora_A.weight": a, f"{path}.lora_B.weight": b}
    return joint, {name: _padded(name, np.asarray(array), lora.r, joint.r) for name, array in tensors.items()}


def _adapted_parameters(names: Iterable[str]) -> list[tuple[str, str]]:
    matches = filter(None, map(_SEPARATE.fullmatch, names))
    return [*dict.fromkeys((match[1], _PARAMETERS[match[2]]) for match in matches)]


def _side_by_side(stored: Tensors, expert: str, names: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return one expert's factors for some projections. B is block-diagonal, and a missing projection has zeros."""

    def factors(side: str) -> list[np.ndarray]:
        found = [stored.get(f"{expert}.{name}.lora_{side}.weight") for name in names]
        zeros = np.zeros_like(next(each for each in found if each is not None))
        return [zeros if each is None else each for each in found]

    b = factors("B")
    blocks = [
        [each if column == row else np.zeros_like(each) for column in range(len(b))] for row, each in enumerate(b)
    ]
    return np.concatenate(factors("A")), np.block(blocks)


_Pairs = dict[str, tuple[np.ndarray, np.ndarray]]


def _separate(path: str, a: np.ndarray, b: np.ndarray, experts: RoutedExpertsSpec) -> _Pairs:
    hidden, width, count = experts.hidden_size, experts.width, experts.count
    kinds = {(hidden, 2 * width): ("gate_proj", "up_proj"), (width, hidden): ("down_proj",)}
    is_pair = a.ndim == b.ndim == 2 and len(a) == b.shape[1] and len(a) % count == 0
    if not is_pair or not (names := kinds.get((a.shape[1], len(b)))):
        raise UserError(f"The factors of {path} are {list(a.shape)} and {list(b.shape)}, which do not fit the base.")
    return {
        f"{path}.{expert}.{name}": (own_a, own_b)
        for expert, own_a in enumerate(np.split(a, count))
        for name, own_b in zip(names, np.split(b[:, expert::count], len(names)), strict=True)
    }


def _halves(pairs: _Pairs, rank: int) -> _Pairs | None:
    """Undo `_side_by_side`, or return None if the gate and the up projection really share their factors."""
    halves = {}
    for path, (a, b) in pairs.items():
        own = slice(rank, None) if path.endswith(".up_proj") else slice(rank)
        if np.count_nonzero(b) > np.count_nonzero(b[:, own]):
            return None
        halves[path] = a[own], b[:, own]
    return halves


def _padded(name: str, factor: np.ndarray, rank: int, to_rank: int) -> np.ndarray:
    axis = int(".lora_B." in name)
    if ".lora_" not in name or factor.ndim != 2 or factor.shape[axis] != rank:
        return factor
    return np.pad(factor, [(0, (to_rank - rank) * (each == axis)) for each in (0, 1)])
