"""The Trainer for supervised fine-tuning."""

from typing import Any

from paddletrainer.recipes.finetune import Finetune, SFTConfig
from paddletrainer.recipes.scripting.tuning_trainer import TuningTrainer
from paddletrainer.recipes.training import add_perplexities


class SFTTrainer(TuningTrainer):
    """Fine-tunes a language model on the replies in conversations. `paddletrainer finetune` runs it.

    `model` is a model, its name or its folder, and `args` is an `SFTConfig`. A data set is rows in memory or a path.
    `compute_metrics` gets logits and labels, or under `eval_with_do_generation` the ids of answers and references.
    """

    recipe_class, config_class = Finetune, SFTConfig

    def log(self, logs: dict[str, Any], start_time: float | None = None, **kwargs: Any) -> None:
        add_perplexities(logs, self.model)
        super().log(logs, **kwargs)
