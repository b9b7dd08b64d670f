"""Continued pretraining on rows of text, by epochs."""

from typing import TYPE_CHECKING

from paddletrainer.data.tokenizer import Tokenizer
from paddletrainer.data.tuning.packing import Packing
from paddletrainer.data.tuning.rows import pad_rows
from paddletrainer.data.tuning.text import TextEncoder
from paddletrainer.errors import UserError
from paddletrainer.models import DecoderConfig
from paddletrainer.recipes.arguments import LoRAArguments
from paddletrainer.recipes.pretrain.arguments import TextArguments, TextDataArguments, TextModelArguments
from paddletrainer.recipes.pretrain.sizing import fit, read_config
from paddletrainer.recipes.tuning import TuningRecipe, required_tokenizer

if TYPE_CHECKING:
    from paddletrainer.models.causal_lm import CausalLM
    from paddletrainer.trainer import Trainer


class TextPretrain(TuningRecipe):
    name = "pretrain_text"
    arguments = (TextModelArguments, LoRAArguments, TextDataArguments, TextArguments)
    length_setting = "max_seq_length"
    metrics = ("loss", "ppl")
    reads_documents = True

    def read_config(self) -> DecoderConfig:
        model = self.settings(TextModelArguments)
        config = read_config(self.start, model)
        return config if model.continue_training else fit(config, self.start.read_tokenizer(), model, self.row_length)

    def encoder(self, config: DecoderConfig, tokenizer: Tokenizer | None) -> TextEncoder:
        tokenizer = required_tokenizer(tokenizer, config)
        if tokenizer.eos_token_id is None:
            raise UserError("A document ends with EOS, and the tokenizer has none. Set eos_token in its config.")
        limit = self.length_limit(config)
        # Packing may cut the documents only if the model has a position for every token of a row.
        is_cut_later = self.packing("train", config).cuts and limit == self.row_length
        return TextEncoder(tokenizer, tokenizer.eos_token_id, None if is_cut_later else limit)

    def packing(self, split: str, config: DecoderConfig) -> Packing:
        data = self.settings(TextDataArguments)
        fills_rows = data.zero_padding and data.truncate_packing
        return Packing(self.row_length, cuts=True) if fills_rows else super().packing(split, config)

    def build_trainer(self, model: "CausalLM") -> "Trainer":
        from paddletrainer.recipes.training import LanguageModelTrainer

        train, dev = self.splits.get("train"), self.splits.get("dev")
        return LanguageModelTrainer(model, None, self.args, pad_rows, train, dev, self.tokenizer)
