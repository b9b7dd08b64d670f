"""The settings of a reward model's training."""

from collections.abc import Iterator
from dataclasses import dataclass

from paddletrainer.arguments import Settings, setting
from paddletrainer.recipes.arguments import TuningArguments


@dataclass
class RewardLossArguments(Settings):
    """Reward loss."""

    center_rewards_coefficient: float | None = setting(
        None, "The weight of a penalty that keeps the sum of a pair's two rewards near 0, such as 0.01.", at_least=0
    )


@dataclass
class RewardArguments(TuningArguments):
    """Recipe."""

    def find_problems(self) -> Iterator[str]:
        yield from super().find_problems()
        if self.do_predict:
            yield "do_predict is true, but reward has no test data. Evaluate other pairs with dev_dataset_path."
