"""The settings of a LoRA adapter."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, replace

from paddletrainer.errors import UserError
from paddletrainer.io.tensor_maps import listed
from paddletrainer.models.config import DecoderConfig
from paddletrainer.models.lora import modules
from paddletrainer.models.lora.modules import of_all_experts
from paddletrainer.models.settings import SettingsReader
from paddletrainer.models.weights import shapes, tables

# The first word is peft's, and the second LLaMA-Factory's.
_EVERY_PROJECTION = ("all-linear", "all")


@dataclass(frozen=True)
class LoRAConfig:
    """An adapted projection adds `x @ A @ B * scale`.

    `lora_alpha` defaults to 2r, or 4 with `rslora`. `target_modules` are names such as "q_proj", or regular
    expressions for whole paths; the default is every projection. `lora_plus_scale` multiplies B's learning rate.
    With `pissa`, A and B start from the weight's top singular vectors, and the scale defaults to 1.
    `modules_to_save` are trained in full and saved with the adapter. With `use_dora`, each output of an adapted
    projection also learns the norm of its weights.
    """

    r: int = 8
    lora_alpha: float | None = None
    lora_dropout: float = 0.0
    target_modules: Sequence[str] | str | None = None
    rslora: bool = False
    pissa: bool = False
    lora_plus_scale: float = 1.0
    _: KW_ONLY
    modules_to_save: Sequence[str] | str | None = None
    use_dora: bool = False

    def __post_init__(self) -> None:
        settings = SettingsReader(vars(self), "LoRAConfig")
        settings.count("r")
        settings.number("lora_alpha", None)
        settings.number("lora_plus_scale")
        settings.rate("lora_dropout")
        settings.flag("use_dora")
        for key in "target_modules", "modules_to_save":
            value = settings.get(key, ())
            if not isinstance(value, Collection) or not all(isinstance(pattern, str) for pattern in value):
                raise settings.error(key, "It must be a list of names, or a regular expression.")

    @property
    def scale(self) -> float:
        if self.lora_alpha is None:
            return 1.0 if self.pissa else 4 / math.sqrt(self.r) if self.rslora else 2.0
        return self.lora_alpha / (math.sqrt(self.r) if self.rslora else self.r)

    def targets(self, config: DecoderConfig) -> list[str]:
        """Return the paths of the projections that are adapted. As in peft, those in `modules_to_save` are not."""
        paths, saved = list(shapes.projection_shapes(config)), set(self.saved_modules(config))
        chosen = {path for path in self._named_projections(paths, config) if not modules.is_inside(path, saved)}
        if not chosen:
            raise UserError("modules_to_save covers all of target_modules, so nothing gets an adapter. Name fewer.")
        _check_whole_layers(chosen, paths)
        if self.use_dora and any(map(modules.is_routed, chosen)):
            in_experts = {path.rpartition(".")[2] for path in chosen if modules.is_routed(path)}
            others = modules.last_words(path for path in paths if path.rpartition(".")[2] not in in_experts)
            raise UserError(
                f"use_dora is true, but peft has no form for DoRA on routed experts. Set target_modules to other "
                f"projections ({others}), or use_dora to false."
            )
        return [path for path in paths if path in chosen]

    def saved_modules(self, config: DecoderConfig) -> list[str]:
        """Return the paths of the outermost modules that are trained in full. A classifier's head is always one."""
        if not self.modules_to_save and not config.classifier:
            return []
        paths = modules.all_modules(config)
        known, chosen = modules.spellings(paths, config), {modules.SCORE}.intersection(paths)
        for pattern in _as_list(self.modules_to_save):
            if not (found := modules.matches("modules_to_save", pattern, known)):
                raise UserError(
                    f'modules_to_save holds "{pattern}", which matches no module. Use {modules.last_words(paths)}.'
                )
            chosen.update(found)
        if modules.has_tied_head(config) and modules.HEAD in chosen:  # It has the embedding's weight.
            chosen = chosen - {modules.HEAD} | {modules.EMBEDDING}
        return [path for path in paths if path in chosen and chosen.isdisjoint(modules.enclosing(path))]

    def saved_tensors(self, config: DecoderConfig) -> list[str]:
        """Return the names of the base's whole tensors that `modules_to_save` covers."""
        saved = set(self.saved_modules(config))
        names = [name for name in shapes.whole_shapes(config) if modules.is_inside(name, saved)] if saved else []
        if routed := next(filter(modules.is_routed, names), None):
            raise UserError(
                f"modules_to_save covers {routed}, but routed experts can only be adapted. "
                "Name other modules, such as the router, gate."
            )
        if group := next(modules.partly_covered(saved, config), None):
            raise UserError(
                f"modules_to_save covers only a part of {listed(group)}, which are trained as one matrix. "
                "Name all of them, or none."
            )
        return names

    def with_tables(self, config: DecoderConfig) -> "LoRAConfig":
        """Return these settings with the token embedding and the head among `modules_to_save`."""
        paths = [name.removesuffix(".weight") for name in tables.tables_of(config)]
        return replace(self, modules_to_save=[*dict.fromkeys([*_as_list(self.modules_to_save), *paths])])

    def _named_projections(self, paths: list[str], config: DecoderConfig) -> set[str]:
        patterns = _as_list(self.target_modules)
        if self.target_modules is None:
            return set(paths)
        if not patterns:
            raise UserError("target_modules is empty. Name projections, or leave it unset to adapt them all.")
        known, chosen = modules.spellings(paths, config), set()
        for pattern in patterns:
            found = paths if pattern in _EVERY_PROJECTION else modules.matches("target_modules", pattern, known)
            if not found:
                others = modules.spellings(modules.all_modules(config), config)
                is_other = modules.matches("target_modules", pattern, others)
                raise UserError(
                    f'target_modules holds "{pattern}", which matches no projection. Use {modules.last_words(paths)}.'
                    + (" To train that module in full, name it in modules_to_save." if is_other else "")
                )
            chosen.update(found)
        return chosen


def _as_list(patterns: Sequence[str] | str | None) -> list[str]:
    return [patterns] if isinstance(patterns, str) else list(patterns or ())


def _check_whole_layers(chosen: Collection[str], paths: Iterable[str]) -> None:
    """The experts of a layer run as one product, so an adapter covers a projection in all of them or in none."""
    adapted = {of_all_experts(path): path for path in sorted(chosen, reverse=True)}
    for path in paths:
        if path not in chosen and (other := adapted.get(of_all_experts(path))):
            raise UserError(
                f"The adapter covers {other}, but not {path}. Adapt a projection in all experts of a layer."
            )
