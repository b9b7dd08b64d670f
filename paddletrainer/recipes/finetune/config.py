"""The settings of `SFTTrainer`."""

from dataclasses import dataclass

from paddletrainer.recipes.finetune import Finetune
from paddletrainer.recipes.flat_config import FlatConfig


@dataclass
class SFTConfig(FlatConfig, *Finetune.arguments):  # type: ignore[misc]
    """The `TrainingArguments` of `SFTTrainer`, with all other keys of a config file for `paddletrainer finetune`."""
