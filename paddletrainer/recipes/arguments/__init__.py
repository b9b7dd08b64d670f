"""The settings that the recipes share."""

from paddletrainer.recipes.arguments.lora import BLOCK_SIZE_HELP, QUANTIZATION_HELP, LoRAArguments
from paddletrainer.recipes.arguments.model import REVISION_HELP, ModelArguments, TrainedModelArguments
from paddletrainer.recipes.arguments.rows import CHAT_TEMPLATE_HELP, RowArguments, data_sets
from paddletrainer.recipes.arguments.run import RecipeArguments, TuningArguments

__all__ = [
    "BLOCK_SIZE_HELP",
    "CHAT_TEMPLATE_HELP",
    "QUANTIZATION_HELP",
    "REVISION_HELP",
    "LoRAArguments",
    "ModelArguments",
    "RecipeArguments",
    "RowArguments",
    "TrainedModelArguments",
    "TuningArguments",
    "data_sets",
]
