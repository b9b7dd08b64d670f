"""Gradient norms, and clipping in place, so that observers see what the update used."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import paddle
from paddle import _C_ops

__all__ = ["Clip", "SharedClip", "squared_norm"]


class SharedClip(paddle.nn.ClipGradByGlobalNorm):
    """A limit on the norm of all parameter groups together. Paddle's own clip limits each group alone."""


@dataclass
class Clip:
    """One of Paddle's clips, and the parameters that it covers."""

    rule: Any
    names: list[str]

    @property
    def limit(self) -> float | None:
        """The limit on the joint norm, if the rule is no more than that."""
        return self.rule.clip_norm if type(self.rule) in (paddle.nn.ClipGradByGlobalNorm, SharedClip) else None

    def apply(
        self,
        parameters: Mapping[str, paddle.Tensor],
        gradients: Mapping[str, paddle.Tensor],
        squared_norms: Mapping[str, float],
    ) -> None:
        names = [name for name in self.names if name in gradients and getattr(parameters[name], "need_clip", True)]
        if self.limit is None:
            clipped = self.rule([(parameters[name], gradients[name]) for name in names])
            for name, (_, gradient) in zip(names, clipped, strict=True):
                gradients[name].copy_(gradient, False)
        elif (norm := sum(squared_norms[name] for name in names) ** 0.5) > self.limit:
            scale_((gradients[name] for name in names), self.limit / norm)


def squared_norm(gradient: paddle.Tensor) -> paddle.Tensor:
    """The sum of squares, of shape [1], in float32 or wider."""
    if gradient.is_selected_rows():
        gradient = _C_ops.merge_selected_rows(gradient)._get_tensor_from_selected_rows()
    if gradient.dtype not in (paddle.float32, paddle.float64):
        gradient = paddle.as_real(gradient) if gradient.is_complex() else gradient.astype("float32")
    return _C_ops.squared_l2_norm(gradient)


def scale_(gradients: Iterable[paddle.Tensor], factor: float) -> None:
    for gradient in gradients:
        if gradient.is_selected_rows():  # has no kernel that works in place
            gradient.copy_(paddle.scale(gradient, factor), False)
        else:
            _C_ops.scale_(gradient, factor, 0.0, True)
