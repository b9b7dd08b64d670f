"""Watches gradients arrive at their parameters."""

import weakref
from collections.abc import Callable, Mapping
from functools import partial

import paddle

from paddletrainer.engine.gradients import unfrozen

__all__ = ["Arrivals"]


class Arrivals:
    """Records in `used` which parameters get a gradient, and weights a backward pass that the user's code starts.

    A zeroed gradient looks like that of a parameter that was used and happened to get zero, so only
    a hook can tell them apart.
    """

    def __init__(self) -> None:
        self.used: set[str] = set()
        #: Each arriving gradient is multiplied by both.
        self.factor = self.missing_scale = 1.0
        #: Given the name of a followed parameter, once autograd has added to its `grad`.
        self.listener: Callable[[str], None] | None = None
        self._watched: dict[int, paddle.Tensor] = {}

    def watch(self, parameters: Mapping[str, paddle.Tensor], follow: bool = False) -> None:
        """Hook frozen parameters too, since a callback may unfreeze them. The hooks end with this object."""
        for name, parameter in parameters.items():
            if id(parameter) not in self._watched and parameter.is_floating_point() | parameter.is_complex():
                self._watched[id(parameter)] = parameter
                with unfrozen(parameter):
                    hook = parameter.register_hook(partial(Arrivals._arrive, weakref.proxy(self), name))
                    if follow:
                        parameter._register_backward_hook(partial(_tell_listener, weakref.ref(self), name))
                weakref.finalize(self, hook.remove).atexit = False

    def note_scaled(self) -> None:
        """The loss has been given the loss scale, so its gradients must not get it again."""
        self.missing_scale = 1.0

    def _arrive(self, name: str, gradient: paddle.Tensor | None) -> paddle.Tensor | None:
        if gradient is None or not gradient._is_initialized():
            return None
        self.used.add(name)
        factor = self.factor * self.missing_scale
        return None if factor == 1 else paddle.scale(gradient, factor)


def _tell_listener(reference: "weakref.ref[Arrivals]", name: str) -> None:
    # Paddle cannot remove this kind of hook, so it may outlive its owner.
    if (arrivals := reference()) is not None and arrivals.listener is not None:
        arrivals.listener(name)
