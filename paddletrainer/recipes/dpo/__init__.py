"""Direct preference optimization and its relatives, of all weights or of LoRA adapters."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from paddletrainer.checkpoint.record import LOSS, RecordPart
from paddletrainer.data.tokenizer import Tokenizer
from paddletrainer.data.tuning.preference import PreferenceEncoder
from paddletrainer.errors import UserError
from paddletrainer.models import DecoderConfig
from paddletrainer.recipes.arguments import LoRAArguments, ModelArguments
from paddletrainer.recipes.dpo.arguments import DPOArguments, PreferenceDataArguments, PreferenceLossArguments
from paddletrainer.recipes.generation_eval.arguments import GenerationArguments
from paddletrainer.recipes.tuning import TuningRecipe

if TYPE_CHECKING:
    from paddletrainer.models.causal_lm import CausalLM
    from paddletrainer.trainer import Trainer

_REWARDS = ("rewards/chosen", "rewards/rejected", "rewards/accuracies", "rewards/margins")


class DPO(TuningRecipe):
    name = "dpo"
    arguments = (
        ModelArguments,
        LoRAArguments,
        PreferenceDataArguments,
        PreferenceLossArguments,
        GenerationArguments,
        DPOArguments,
    )
    length_setting = "max_seq_len"
    length_factor = 2  # A row holds the prompt twice.
    has_pairs = True

    def __init__(self, parsed: Sequence[Any]) -> None:
        super().__init__(parsed)
        self.data, self.loss = self.settings(PreferenceDataArguments), self.settings(PreferenceLossArguments)
        self.metrics = ("loss", "sft_loss", *_REWARDS, "logps/chosen", "logps/rejected", f"{self.loss.loss_type}_loss")

    def used_splits(self) -> list[str]:
        return [split for split in super().used_splits() if split != "test"]  # The arguments refuse do_predict.

    def encoder(self, config: DecoderConfig, tokenizer: Tokenizer | None) -> PreferenceEncoder:
        if tokenizer is None:
            raise UserError(f"{config.name_or_path} has no tokenizer.json. Set tokenizer_name_or_path.")
        return PreferenceEncoder(tokenizer, self.length_limit(config), self.data.max_prompt_len)

    def load_model(self) -> "CausalLM":
        model = super().load_model()
        model.disable_dropout()
        return model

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


ARGUMENTS, main = DPO.arguments, DPO.main
