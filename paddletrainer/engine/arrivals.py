"""Watches gradients arrive at their parameters."""

import weakref
from collections.abc import Mapping
from functools import partial

import paddle

__all__ = ["Arrivals"]


class Arrivals:
    """Records in `used` which parameters get a gradient, and multiplies each arriving one by `factor`.

    A zeroed gradient looks like that of a parameter that was used and happened to get zero, so only
    a hook can tell them apart. The factor weights a backward pass that the user's code starts itself.
    """

    def __init__(self) -> None:
        self.used: set[str] = set()
        self.factor = 1.0
        self._watched: set[str] = set()

    def watch(self, parameters: Mapping[str, paddle.Tensor]) -> None:
        """Hook frozen parameters too, since a callback may unfreeze them. The hooks end with this object."""
        for name, parameter in parameters.items():
            if name not in self._watched and parameter.is_floating_point() | parameter.is_complex():
                self._watched.add(name)
                was_frozen, parameter.stop_gradient = parameter.stop_gradient, False
                hook = parameter.register_hook(partial(Arrivals._arrive, weakref.proxy(self), name))
                parameter.stop_gradient = was_frozen
                weakref.finalize(self, hook.remove).atexit = False

    def _arrive(self, name: str, gradient: paddle.Tensor | None) -> paddle.Tensor | None:
        if gradient is None or not gradient._is_initialized():
            return None
        self.used.add(name)
        return None if self.factor == 1 else paddle.scale(gradient, self.factor)
