"""Supervised fine-tuning, of all weights or of LoRA adapters."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from paddletrainer.data.tokenizer import Tokenizer
from paddletrainer.data.tuning.rows import MappedRows
from paddletrainer.data.tuning.supervised import SupervisedEncoder
from paddletrainer.models import DecoderConfig
from paddletrainer.monitoring.messages import warn_once
from paddletrainer.recipes.arguments import LoRAArguments, TrainedModelArguments
from paddletrainer.recipes.finetune.arguments import FinetuneArguments, FinetuneDataArguments, UnbuiltArguments
from paddletrainer.recipes.generation_eval.arguments import GenerationArguments
from paddletrainer.recipes.scripting.flat_config import FlatConfig
from paddletrainer.recipes.tuning import TuningRecipe

if TYPE_CHECKING:
    from paddletrainer.models.causal_lm import CausalLM
    from paddletrainer.trainer import Trainer


class Finetune(TuningRecipe):
    name = "finetune"
    arguments = (
        TrainedModelArguments,
        LoRAArguments,
        FinetuneDataArguments,
        GenerationArguments,
        UnbuiltArguments,
        FinetuneArguments,
    )
    length_setting = "max_length"
    metrics = ("loss", "ppl", "accuracy")

    def encoder(self, config: DecoderConfig, tokenizer: Tokenizer | None) -> SupervisedEncoder:
        data, limit = self.settings(FinetuneDataArguments), self.length_limit(config)
        if (asked := self.args.max_seq_length) not in (FinetuneArguments.max_seq_length, data.max_length):
            warn_once(
                f"max_seq_length is {asked}, but it does not limit the rows of fine-tuning. "
                f"Set max_length, which is {data.max_length}."
            )
        return SupervisedEncoder(
            tokenizer,
            config.vocab_size,
            limit,
            data.src_length,
            data.autoregressive,
            data.data_encoding,
            renames=data.rename_columns,
            splits_turns=data.split_multi_turn,
            truncation=data.truncation_strategy,
        )

    def load_model(self) -> "CausalLM":
        model = super().load_model()
        model.report_accuracy = True
        return model

    def build_trainer(self, model: "CausalLM") -> "Trainer":
        from paddletrainer.recipes.finetune.trainer import SFTTrainer

        return SFTTrainer(model, self)


class PreparedRun(NamedTuple):
    """What a run has prepared beside its Trainer. A split that the run does not use is None."""

    config: DecoderConfig
    tokenizer: Tokenizer | None
    train: MappedRows | None
    dev: MappedRows | None
    test: MappedRows | None


def set_up(argv: list[str]) -> tuple["Trainer", PreparedRun]:
    """Build the Trainer that the command line describes, for a script that runs it itself."""
    recipe = Finetune(Finetune.parse(argv, "paddletrainer finetune"))
    trainer = recipe.set_up()
    return trainer, PreparedRun(recipe.config, recipe.tokenizer, *map(recipe.splits.get, ("train", "dev", "test")))


@dataclass
class SFTConfig(FlatConfig, *Finetune.arguments):  # type: ignore[misc]
    """The `TrainingArguments` of `SFTTrainer`, with all other keys of a config file for `paddletrainer finetune`."""


@dataclass
class _OtherArguments(GenerationArguments, UnbuiltArguments):
    """Other options of PaddleNLP's script."""


# Scripts unpack these five.
ARGUMENTS = (TrainedModelArguments, LoRAArguments, FinetuneDataArguments, _OtherArguments, FinetuneArguments)
main = Finetune.main
