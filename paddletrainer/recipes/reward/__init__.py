"""Training a reward model on the pairs of DPO, whole or with LoRA adapters."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from paddletrainer.checkpoint.record import LOSS, RecordPart
from paddletrainer.data.tuning.reward import RewardEncoder
from paddletrainer.errors import UserError
from paddletrainer.models import DecoderConfig
from paddletrainer.monitoring.messages import notice
from paddletrainer.recipes.arguments import LoRAArguments, ModelArguments
from paddletrainer.recipes.dpo.arguments import PreferenceDataArguments
from paddletrainer.recipes.dpo.pair_recipe import PairRecipe
from paddletrainer.recipes.reward.arguments import RewardArguments, RewardLossArguments
from paddletrainer.recipes.scripting.flat_config import FlatConfig

if TYPE_CHECKING:
    from paddletrainer.trainer import Trainer


class Reward(PairRecipe):
    name = "reward"
    arguments = (ModelArguments, LoRAArguments, PreferenceDataArguments, RewardLossArguments, RewardArguments)
    metrics = ("loss", "accuracy", "margin", "rewards/chosen", "rewards/rejected")
    encoder_class = RewardEncoder

    def __init__(self, parsed: Sequence[Any]) -> None:
        super().__init__(parsed)
        self.loss = self.settings(RewardLossArguments)
        self.start.with_head = self._with_reward_head

    def load_model(self) -> Any:
        model = super().load_model()
        model.config = self._with_pad_token(model.config)
        if model.lora_config and (pad_id := model.config.pad_token_id) is not None:
            notice(f"For the same scores in peft, load the base there with num_labels=1 and pad_token_id={pad_id}.")
        return model

    def build_trainer(self, model: Any) -> "Trainer":
        from paddletrainer.recipes.reward.trainer import RewardTrainer

        return RewardTrainer(model, self)

    def record_parts(self, trainer: "Trainer") -> dict[str, RecordPart]:
        return super().record_parts(trainer) | {LOSS: RecordPart(self.loss.to_dict())}

    def _with_reward_head(self, config: DecoderConfig) -> DecoderConfig:
        if config.classifier and config.num_labels == 1:
            return config
        if self.start.is_object:
            found = f"a classifier with {config.num_labels} labels" if config.classifier else "a language model"
            raise UserError(
                f"The model is {found}, but a reward model has one score. Give its name, or load it with "
                "AutoModelForSequenceClassification.from_pretrained(name, num_labels=1)."
            )
        return config.as_classifier(num_labels=1)

    def _with_pad_token(self, config: DecoderConfig) -> DecoderConfig:
        """Make the model and the tokenizer agree, because transformers finds the end of a padded text by this id."""
        tokenizer = self.tokenizer
        assert tokenizer is not None, "The encoder needs one."
        if tokenizer.pad_token is None and tokenizer.eos_token:
            notice(f"The tokenizer has no pad token, so its EOS, {tokenizer.eos_token}, is saved as that.")
            tokenizer.add_special_tokens({"pad_token": tokenizer.eos_token})
        if tokenizer.pad_token_id in (None, config.pad_token_id):
            return config
        if config.pad_token_id is not None:
            notice(
                f"The model's pad_token_id, {config.pad_token_id}, becomes the tokenizer's, {tokenizer.pad_token_id}."
            )
        return config.replace(pad_token_id=tokenizer.pad_token_id)


@dataclass
class RewardConfig(FlatConfig, *Reward.arguments):  # type: ignore[misc]
    """The `TrainingArguments` of `RewardTrainer`, with all other keys of a config file for `paddletrainer reward`."""
