"""Chooses the recipe for a config of PaddleFormers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from paddletrainer.arguments import PdArgumentParser
from paddletrainer.errors import UserError
from paddletrainer.recipes.dpo import DPO
from paddletrainer.recipes.finetune import Finetune
from paddletrainer.recipes.pretrain import Pretrain
from paddletrainer.recipes.pretrain.text import TextPretrain
from paddletrainer.recipes.recipe import Recipe

RECIPES: tuple[type[Recipe], ...] = (Finetune, DPO, TextPretrain, Pretrain)
_USE_PT = "Pretrain with stage set to PT, on rows of text or on token files, and with the model in config.json."


@dataclass
class _Choice:
    """The keys that choose the recipe. They are checked later, with all others."""

    stage: Any = None
    dataset_type: Any = None
    input_dir: Any = None
    train_dataset_path: Any = None
    trainer_args: Any = None
    model_args: Any = None
    env: Any = None


def recipe_for(argv: Sequence[str]) -> type[Recipe]:
    """Return the recipe of the `stage` in `[config] [--flag value ...]`, or say why there is none."""
    choice, _ = PdArgumentParser(_Choice, add_help=False).parse_command(argv, return_remaining_strings=True)
    stage = str(choice.stage or "SFT").strip().upper()
    if section := next((name for name in ("trainer_args", "model_args", "env") if getattr(choice, name)), None):
        raise UserError(f"The config has a section {section}, so it is for ERNIE's own pretraining script. {_USE_PT}")
    if stage.startswith("VL-"):
        raise UserError(
            f"stage is {choice.stage}, which trains on images, and only text models are built. For text alone, "
            f"set stage to {stage.removeprefix('VL-')}."
        )
    if stage.endswith("_PRETRAIN"):
        raise UserError(f"stage is {choice.stage}, a script of PaddleFormers with its own model and data. {_USE_PT}")
    if stage == "PT":
        has_token_files = choice.dataset_type == "pretrain" or (choice.input_dir and not choice.train_dataset_path)
        return Pretrain if has_token_files else TextPretrain
    if stage not in ("SFT", "DPO"):
        raise UserError(f"stage is {str(choice.stage)[:100]}, but it must be one of SFT, DPO, PT.")
    return DPO if stage == "DPO" else Finetune
