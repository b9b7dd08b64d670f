"""The settings of `DPOTrainer`."""

from dataclasses import dataclass

from paddletrainer.recipes.dpo import DPO
from paddletrainer.recipes.flat_config import FlatConfig


@dataclass
class DPOConfig(FlatConfig, *DPO.arguments):  # type: ignore[misc]
    """The `TrainingArguments` of `DPOTrainer`, with all other keys of a config file for `paddletrainer dpo`."""
