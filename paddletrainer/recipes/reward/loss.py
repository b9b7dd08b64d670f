"""The Bradley-Terry loss of a reward model, and the batches that it reads."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F

from paddletrainer.data.tuning.rows import pad_rows
from paddletrainer.engine.loss_parts import report_loss_parts
from paddletrainer.recipes.dpo.pairs import sample_starts
from paddletrainer.recipes.reward.arguments import RewardLossArguments


def pad_reward_pairs(rows: Sequence[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """Pad the rows. Each pair's label is the index of its better side, which always comes first."""
    batch = pad_rows(rows)
    pairs = sample_starts(batch).sum(axis=1) // 2
    margins = [row.get("margins", np.zeros(count, np.float32)) for row, count in zip(rows, pairs, strict=True)]
    return batch | {"labels": np.zeros(pairs.sum(), np.int64), "margins": np.concatenate(margins)}


class RewardLoss:
    def __init__(self, settings: RewardLossArguments) -> None:
        self.settings = settings

    def loss_count(self, inputs: Mapping[str, Any]) -> int:
        """The loss is a mean over pairs, so the Trainer weights micro-batches by those."""
        return len(inputs["labels"])

    def __call__(self, rewards: paddle.Tensor, wanted_margins: paddle.Tensor) -> paddle.Tensor:
        """`rewards` is [pairs, 2]: the chosen side's, and then the rejected one's. The rows give `wanted_margins`."""
        chosen, rejected = rewards.unbind(axis=1)
        margins = chosen - rejected
        figures = {"accuracy": (margins > 0).astype(rewards.dtype), "margin": margins}
        report_loss_parts(figures | {"rewards/chosen": chosen, "rewards/rejected": rejected})
        loss = -F.log_sigmoid(margins - wanted_margins.astype(rewards.dtype)).mean()
        if weight := self.settings.center_rewards_coefficient:
            return loss + weight * (chosen + rejected).square().mean()
        return loss
