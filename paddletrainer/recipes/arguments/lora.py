"""The settings of LoRA adapters and of their quantized base."""

import re
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any

from paddletrainer.arguments import Settings, inert, setting
from paddletrainer.arguments.values import Expected, words
from paddletrainer.errors import UserError
from paddletrainer.models.lora.config import LoRAConfig
from paddletrainer.models.specs.quantization import Quantization, quantization_of
from paddletrainer.monitoring.messages import notice, warn_once

QUANTIZATION_HELP = "Quantizes the frozen projections as they load: nf4 or weight_only_int8."
BLOCK_SIZE_HELP = "The weights that share one scale under nf4: a power of two from 32 to 4096."
_PARTS = ("target_modules", "modules_to_save", "lora_dropout", "use_dora")


def _patterns(value: Any) -> list[str] | None:
    """Read names or regular expressions. Commas and spaces separate names, but are a part of an expression."""
    if value is None or (isinstance(value, str) and value.strip().lower() in ("", "none", "null")):
        return None
    items = list(value) if isinstance(value, list | tuple | set) else [value]
    if not all(isinstance(item, str) for item in items):
        raise Expected("a list of names, or a regular expression")
    return [part for item in items for part in (words(item) if re.fullmatch(r"[\w\s.,-]*", item) else [item.strip()])]


@dataclass
class LoRAArguments(Settings):
    """LoRA."""

    lora: bool = setting(False, "Freeze the model, and train adapters on the projections of its layers.")
    lora_path: str | None = setting(None, "The folder of an adapter to start from. It brings its own rank and scale.")
    lora_rank: int = setting(8, "The adapters' rank, r.", at_least=1)
    lora_alpha: int = setting(-1, "Adapters are scaled by lora_alpha / r. Unset, it is 2r, or 4 with rslora.")
    rslora: bool = setting(False, "Scale by lora_alpha / sqrt(r).")
    lora_plus_scale: float = setting(1.0, "A factor on the learning rate of the B matrices.", above=0)
    pissa: bool = setting(False, "Start the adapters from the weights' top singular vectors. The scale defaults to 1.")
    rslora_plus: bool = setting(False, "Short for rslora with a lora_plus_scale of 4.")
    use_quick_lora: bool = inert(False, "There is one implementation of the adapters.")
    weight_quantize_algo: str | None = setting(None, QUANTIZATION_HELP)
    _: KW_ONLY  # so that the fields of subclasses keep their positions
    qlora_weight_blocksize: int = setting(64, BLOCK_SIZE_HELP)
    qlora_weight_double_quant: bool = setting(
        False, "Quantizes the scales too. That is not built, so it is refused together with weight_quantize_algo."
    )
    qlora_weight_double_quant_block_size: int = inert(256, "For qlora_weight_double_quant, which is not built.")
    target_modules: list[str] | None = setting(
        None, "The projections to adapt: names such as q_proj, or regular expressions. Unset, all.", read=_patterns
    )
    modules_to_save: list[str] | None = setting(
        None, "Modules such as lm_head that are trained in full, and saved with the adapter.", read=_patterns
    )
    lora_dropout: float = setting(0.0, "The rate of dropout on the adapters' inputs.", at_least=0, below=1)
    use_dora: bool = setting(False, "Also train the norm of each output's weights (DoRA).")

    def fill_in(self) -> None:
        super().fill_in()
        if self.rslora_plus:
            self.rslora, self.lora_plus_scale = True, 4.0
        if not self.weight_quantize_algo and self.qlora_weight_double_quant:
            notice("qlora_weight_double_quant has no effect, because weight_quantize_algo is not set.")
        if not self.lora and (given := [name for name in _PARTS if getattr(self, name)]):
            warn_once(f"lora is false, so no new adapter is made, and these have no effect: {', '.join(given)}.")

    def find_problems(self) -> Iterator[str]:
        yield from super().find_problems()
        if self.lora_path and not self.lora:
            yield f"lora_path is {self.lora_path!r}, but lora is false. Set lora to true, or remove lora_path."
        if self.lora_alpha != -1 and self.lora_alpha < 1:
            yield f"lora_alpha is {self.lora_alpha}. Make it positive, or -1 for the default."
        try:
            quantization = self.quantization
        except UserError as error:
            yield str(error)
            return
        if quantization and not self.lora:
            yield (
                f"weight_quantize_algo is {self.weight_quantize_algo!r}, but lora is false, and quantized weights "
                "cannot be trained. Set lora to true, or remove weight_quantize_algo."
            )
        if quantization and self.qlora_weight_double_quant:
            yield "qlora_weight_double_quant is true, but the scales are always stored in float32. Remove it."

    def adapter_config(self) -> LoRAConfig:
        """Return the settings of a new adapter."""
        named = {name: getattr(self, name) for name in ("rslora", "pissa", "lora_plus_scale", *_PARTS)}
        return LoRAConfig(self.lora_rank, self.lora_alpha if self.lora_alpha > 0 else None, **named)

    @property
    def quantization(self) -> Quantization | None:
        return quantization_of(self.weight_quantize_algo, self.qlora_weight_blocksize)
