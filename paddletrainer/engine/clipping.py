"""Clipping in place, so that observers see what the update used."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import paddle
from paddle import _C_ops
from paddle.nn.clip import ClipGradBase

__all__ = ["Clip", "SharedClip", "scale_"]


class SharedClip(paddle.nn.ClipGradByGlobalNorm):
    """A limit on the norm of all parameter groups together. Paddle's own clip limits each group alone."""


@dataclass
class Clip:
    """One of Paddle's clips, and this rank's parameters that it covers. Its `key` is the same on all ranks."""

    key: str
    rule: ClipGradBase
    names: list[str]

    @property
    def limit(self) -> float | None:
        """The limit on the joint norm, if the rule is no more than that."""
        return self.rule.clip_norm if type(self.rule) in (paddle.nn.ClipGradByGlobalNorm, SharedClip) else None

    @property
    def works_on_shards(self) -> bool:
        return self.limit is not None or type(self.rule) in (paddle.nn.ClipGradByNorm, paddle.nn.ClipGradByValue)

    def apply(
        self,
        parameters: Mapping[str, paddle.Tensor],
        gradients: Mapping[str, paddle.Tensor],
        joint_square: float,
        whole_square: Callable[[str], float],
    ) -> None:
        """The squared norms are those of whole tensors, of which `gradients` may be shards."""
        names = [name for name in self.names if name in gradients]
        if self.limit is not None:
            _limit_norm((gradients[name] for name in names), joint_square, self.limit)
        elif type(self.rule) is paddle.nn.ClipGradByNorm:
            for name in names:
                _limit_norm([gradients[name]], whole_square(name), self.rule.clip_norm)
        else:
            with paddle.no_grad():
                clipped = self.rule([(parameters[name], gradients[name]) for name in names])
                for name, (_, gradient) in zip(names, clipped, strict=True):
                    gradients[name].copy_(gradient, False)


def _limit_norm(gradients: Iterable[paddle.Tensor], square: float, limit: float) -> None:
    if (norm := square**0.5) > limit:
        scale_(gradients, limit / norm)


def scale_(gradients: Iterable[paddle.Tensor], factor: float) -> None:
    for gradient in gradients:
        if gradient.is_selected_rows():  # has no kernel that works in place
            gradient.copy_(paddle.scale(gradient.detach(), factor), False)
        else:
            _C_ops.scale_(gradient.detach(), factor, 0.0, True)
