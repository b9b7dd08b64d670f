"""The number formats of the forward and backward passes."""

import warnings
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import paddle

from paddletrainer.arguments import TrainingArguments
from paddletrainer.engine.gradients import drop_gradient
from paddletrainer.engine.scaler import LossScaler
from paddletrainer.logs import warn_once

__all__ = ["Precision"]


class Precision:
    """`paddle.amp` does the casting. On a CPU it does none, and all else here still applies."""

    def __init__(self, args: TrainingArguments, scaler: LossScaler | None) -> None:
        self.amp_dtype = "float16" if args.fp16 else "bfloat16" if args.bf16 else None
        self.scaler = scaler
        self.has_main_grads = bool(self.amp_dtype and args.amp_master_grad)
        self._args = args
        if self.amp_dtype and paddle.get_device() == "cpu":
            warnings.filterwarnings("ignore", "amp_guard can only be enabled")
            warn_once(
                f"A CPU has no {self.amp_dtype} arithmetic, so this run computes in float32. "
                "Loss scaling and amp_master_grad still apply."
            )

    @property
    def loss_scale(self) -> float:
        return 1.0 if self.scaler is None else self.scaler.value

    def back_off(self) -> bool:
        """After a value that is not finite: whether a lower loss scale may help, which is then set."""
        return self.scaler is not None and self.scaler.back_off()

    def note_success(self) -> None:
        if self.scaler is not None:
            self.scaler.note_success()

    def cast(self, model: paddle.nn.Layer) -> None:
        """Under O2, store the weights in 16 bits. The engine keeps the masters, so no optimizer is decorated."""
        if self.amp_dtype and self._args.fp16_opt_level == "O2":
            paddle.amp.decorate(models=model, level="O2", dtype=self.amp_dtype)

    def place_gradients(self, parameters: Iterable[paddle.Tensor]) -> None:
        """Start without gradients, and with or without `main_grad`, whatever an earlier Trainer has left."""
        for parameter in parameters:
            drop_gradient(parameter)
            if self.has_main_grads:
                parameter.main_grad = None
            else:
                vars(parameter).pop("main_grad", None)

    def autocast(self) -> AbstractContextManager[Any]:
        args = self._args
        if self.amp_dtype is None or args.fp16_opt_level == "O0":
            return nullcontext()
        return paddle.amp.auto_cast(
            enable=True,
            custom_white_list=args.amp_custom_white_list,
            custom_black_list=args.amp_custom_black_list,
            level=args.fp16_opt_level,
            dtype=self.amp_dtype,
        )
