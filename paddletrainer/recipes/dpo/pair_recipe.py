"""What the recipes that train on pairs of a chosen and a rejected answer have in common."""

from collections.abc import Sequence
from typing import Any, ClassVar

from paddletrainer.data.tokenizer import Tokenizer
from paddletrainer.data.tuning.preference import PreferenceEncoder
from paddletrainer.models import DecoderConfig
from paddletrainer.recipes.dpo.arguments import PreferenceDataArguments
from paddletrainer.recipes.tuning import TuningRecipe, required_tokenizer


class PairRecipe(TuningRecipe):
    length_setting = "max_seq_len"
    length_factor = 2  # A row holds the prompt twice.
    has_pairs = True
    encoder_class: ClassVar[type[PreferenceEncoder]] = PreferenceEncoder

    def __init__(self, parsed: Sequence[Any]) -> None:
        super().__init__(parsed)
        self.data = self.settings(PreferenceDataArguments)

    def used_splits(self) -> list[str]:
        return [split for split in super().used_splits() if split != "test"]  # The arguments refuse do_predict.

    def encoder(self, config: DecoderConfig, tokenizer: Tokenizer | None) -> PreferenceEncoder:
        tokenizer = required_tokenizer(tokenizer, config)
        return self.encoder_class(tokenizer, self.length_limit(config), self.data.max_prompt_len)

    def load_model(self) -> Any:
        model = super().load_model()
        model.disable_dropout()
        return model
