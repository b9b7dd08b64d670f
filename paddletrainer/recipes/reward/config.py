"""The settings of `RewardTrainer`."""

from dataclasses import dataclass

from paddletrainer.recipes.flat_config import FlatConfig
from paddletrainer.recipes.reward import Reward


@dataclass
class RewardConfig(FlatConfig, *Reward.arguments):  # type: ignore[misc]
    """The `TrainingArguments` of `RewardTrainer`, with all other keys of a config file for `paddletrainer reward`."""
