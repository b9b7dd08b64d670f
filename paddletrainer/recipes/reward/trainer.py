"""The Trainer for reward models."""

from typing import Any

import numpy as np
import paddle

from paddletrainer.backend.tensors import upload
from paddletrainer.errors import UserError
from paddletrainer.recipes.reward import Reward, RewardConfig
from paddletrainer.recipes.reward.loss import RewardLoss, pad_reward_pairs
from paddletrainer.recipes.scripting.tuning_trainer import TuningTrainer

_MODEL_INPUTS = ("input_ids", "position_ids", "attention_mask")


class RewardTrainer(TuningTrainer):
    """Trains a classifier with one label to score chosen answers above rejected ones. `paddletrainer reward` runs it.

    It takes the parameters of `SFTTrainer`, with a `RewardConfig`. `predict` and `compute_metrics` get the rewards as
    [pairs, 2], with the chosen answer first. So the labels, which index the better answer, are all 0.
    """

    recipe_class, config_class = Reward, RewardConfig
    _collate = staticmethod(pad_reward_pairs)

    def compute_loss(
        self, model: paddle.nn.Layer, inputs: Any, return_outputs: bool = False, num_items_in_batch: None = None
    ) -> Any:
        if "margins" not in inputs:
            raise UserError("The batch has no margins. Let your data_collator add them, with one number for each pair.")
        scores = model(**{name: inputs[name] for name in _MODEL_INPUTS}, per_sample=True)
        with paddle.amp.auto_cast(enable=False):
            (margins,) = upload([np.asarray(inputs["margins"])])
            loss = self.criterion(rewards := scores.logits.reshape([-1, 2]), margins)
            loss = self.model.with_balance_loss(loss, getattr(scores, "sample_balance_losses", None))
        return (loss, rewards) if return_outputs else loss

    def _criterion(self) -> RewardLoss:
        return RewardLoss(self.recipe.loss)
