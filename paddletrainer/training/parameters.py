"""Checks what a Trainer is built from."""

from typing import Any

import paddle

from paddletrainer.arguments import TrainingArguments
from paddletrainer.errors import UserError


def check_parameters(model: Any, criterion: Any, args: Any, resume_from_custom_func: Any) -> None:
    if not isinstance(model, paddle.nn.Layer):
        raise UserError(f"model must be a paddle.nn.Layer, not {type(model).__name__}.")
    if isinstance(criterion, TrainingArguments):
        raise UserError("The Trainer's second parameter is criterion. Pass the arguments as args=.")
    if args is not None and not hasattr(args, "layout"):
        raise UserError(
            f"args is a {type(args).__module__}.{type(args).__name__}, which does not derive from paddletrainer's "
            "TrainingArguments. Import that class from paddletrainer. For a subclass that PaddleNLP or PaddleFormers "
            "defines, add this line to the script's imports: import paddletrainer.takeover"
        )
    if resume_from_custom_func is not None:
        raise UserError(
            "resume_from_custom_func is not supported. Load the weights before you build the Trainer, or override "
            "_load_from_checkpoint."
        )
