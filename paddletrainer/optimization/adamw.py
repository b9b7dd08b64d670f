"""The default optimizer."""

from typing import Any

import paddle
from paddle import _C_ops

from paddletrainer import runtime

__all__ = ["AdamW"]


class AdamW(paddle.optimizer.AdamW):
    """Paddle's AdamW, with its arguments and its state.

    On a CPU without AVX-512, Paddle's kernel is several times slower than its merged Adam. There, the weights are
    decayed first and that kernel then makes the same update.
    """

    def _apply_optimize(self, loss: Any, startup_program: Any, params_grads: Any, param_group_idx: int = 0) -> Any:
        """Once all state exists, skip Paddle's set-up, which costs more than a small model's whole update."""
        is_routine = (
            isinstance(params_grads, list)
            and self._grad_clip is None
            and not (self._auxiliary_vars or self._use_fusion_storage)
            and (rate := self._global_learning_rate()) is not None
            and all(weight.name in self._already_create_accumulator and _is_plain(weight) for weight, _ in params_grads)
        )
        if not is_routine:
            return super()._apply_optimize(loss, startup_program, params_grads, param_group_idx)
        _C_ops.full_(rate, [], float(self.get_lr()), rate.dtype, rate.place)
        block = paddle.base.default_main_program().global_block()
        for pair in params_grads:
            self._append_optimize_op(block, pair)
        return None

    def _append_optimize_op(self, block: Any, param_and_grad: Any) -> Any:
        if runtime.cpu_has("avx512f") or not paddle.in_dynamic_mode():
            return super()._append_optimize_op(block, param_and_grad)
        if isinstance(param_and_grad, dict):
            param_and_grad = self._update_param_group(param_and_grad)
        weight, gradient = param_and_grad
        is_plain = weight.dtype == gradient.dtype == paddle.float32 and gradient.is_dense() and not self._amsgrad
        if not (is_plain and weight.place.is_cpu_place() and self._lr_ratio is None and self._has_constant_betas()):
            return super()._append_optimize_op(block, param_and_grad)
        rate = self._create_param_lr(param_and_grad)
        if self._weight_decay and (self._apply_decay_param_fun is None or self._apply_decay_param_fun(weight.name)):
            _C_ops.scale_(weight, 1 - rate.item() * float(self._weight_decay), 0.0, True)
        moment1, moment2, power1, power2 = (
            [self._get_accumulator_master(name, weight)]
            for name in (self._moment1_acc_str, self._moment2_acc_str, self._beta1_pow_acc_str, self._beta2_pow_acc_str)
        )
        _C_ops.merged_adam_(
            [weight], [gradient], [rate], moment1, moment2, None, power1, power2, None,
            self._beta1, self._beta2, self._epsilon, False, False, False,
        )  # fmt: skip
        return None

    def _has_constant_betas(self) -> bool:
        return isinstance(self._beta1, float) and isinstance(self._beta2, float)


def _is_plain(weight: paddle.Tensor) -> bool:
    return weight._is_initialized() and getattr(weight, "regularizer", None) is None
