"""Weights that several pipeline ranks hold a copy of, such as tied embeddings."""

import paddle

from paddletrainer.distributed.group import Group
from paddletrainer.engine.arrivals import Arrivals
from paddletrainer.engine.replicas.whole import dense_gradient

__all__ = ["Tie"]


class Tie:
    """Keeps the copies of `parameters` equal across `group`, whose first rank leads. Every call is collective."""

    def __init__(self, group: Group, parameters: list[paddle.Tensor]) -> None:
        self._group = group
        self._parameters = {str(index): parameter for index, parameter in enumerate(parameters)}
        self._arrivals = Arrivals()
        self._arrivals.watch(self._parameters)
        for parameter in parameters:
            group.broadcast_(parameter)
        self.begin_window()

    def begin_window(self) -> None:
        """Freezing goes by name, and the name that one process knows is that of the first copy."""
        parameters = self._parameters.values()
        frozen = self._group.gather_numbers([parameter.stop_gradient for parameter in parameters])[0]
        for parameter, is_frozen in zip(parameters, frozen, strict=True):
            parameter.stop_gradient = bool(is_frozen)
        self._arrivals.used.clear()

    def sum_gradients(self) -> None:
        users = self._group.gather_numbers([key in self._arrivals.used for key in self._parameters]).sum(axis=0)
        for (key, parameter), count in zip(self._parameters.items(), users, strict=True):
            if not count:
                continue
            if key not in self._arrivals.used:  # through autograd, so that the engine too sees it as used
                paddle.autograd.backward([parameter], [paddle.zeros_like(parameter)])
            self._group.sum_(dense_gradient(parameter))
