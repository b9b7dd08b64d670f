"""Direct preference optimization and its relatives, of all weights or of LoRA adapters."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from paddletrainer.checkpoint.record import LOSS, RecordPart
from paddletrainer.recipes.arguments import LoRAArguments, ModelArguments
from paddletrainer.recipes.dpo.arguments import DPOArguments, PreferenceDataArguments, PreferenceLossArguments
from paddletrainer.recipes.dpo.pair_recipe import PairRecipe
from paddletrainer.recipes.generation_eval.arguments import GenerationArguments
from paddletrainer.recipes.scripting.flat_config import FlatConfig

if TYPE_CHECKING:
    from paddletrainer.models.causal_lm import CausalLM
    from paddletrainer.trainer import Trainer

_REWARDS = ("rewards/chosen", "rewards/rejected", "rewards/accuracies", "rewards/margins")


class DPO(PairRecipe):
    name = "dpo"
    arguments = (
        ModelArguments,
        LoRAArguments,
        PreferenceDataArguments,
        PreferenceLossArguments,
        GenerationArguments,
        DPOArguments,
    )

    def __init__(self, parsed: Sequence[Any]) -> None:
        super().__init__(parsed)
        self.loss = self.settings(PreferenceLossArguments)
        self.metrics = ("loss", "sft_loss", *_REWARDS, "logps/chosen", "logps/rejected", f"{self.loss.loss_type}_loss")

    def build_trainer(self, model: "CausalLM") -> "Trainer":
        from paddletrainer.recipes.dpo.trainer import DPOTrainer

        return DPOTrainer(model, args=self)

    def record_parts(self, trainer: Any) -> dict[str, RecordPart]:
        loss = self.loss.to_dict() | {"ref_model": trainer.ref_fingerprint}
        return super().record_parts(trainer) | {LOSS: RecordPart(loss)}

    def set_up(self) -> "Trainer":
        trainer: Any = super().set_up()
        trainer.reference.score(trainer)
        return trainer


@dataclass
class DPOConfig(FlatConfig, *DPO.arguments):  # type: ignore[misc]
    """The `TrainingArguments` of `DPOTrainer`, with all other keys of a config file for `paddletrainer dpo`."""


# Scripts unpack these five.
ARGUMENTS = (ModelArguments, LoRAArguments, PreferenceDataArguments, PreferenceLossArguments, DPOArguments)
main = DPO.main
