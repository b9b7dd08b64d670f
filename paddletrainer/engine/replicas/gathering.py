"""When stage 3 makes a weight whole: while a layer that uses it runs forward, and again while it runs backward."""

import dataclasses
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import paddle

from paddletrainer.engine.replicas.sliced import SlicedWeights
from paddletrainer.engine.waiting import timed_apart
from paddletrainer.errors import UserError

__all__ = ["Gathering", "make_whole"]


@dataclasses.dataclass(eq=False)
class _Call:
    """One call of a layer, or a whole pass for what is used outside any layer."""

    weights: dict[int, paddle.Tensor] = dataclasses.field(default_factory=dict)
    # Its backward pass is over when its inputs and these parameters, by id, all have their gradients.
    inputs_left: int = 0
    trained: frozenset[int] = frozenset()


class Gathering:
    """Hooks a model's layers. Unlike fleet's hooks, these allow outputs of any form, free frozen weights after the
    backward pass, and notice a weight that is read outside its own layer, as a tied head reads the embedding's.
    """

    def __init__(self, model: paddle.nn.Layer, weights: SlicedWeights) -> None:
        self._weights = weights
        self._forward: list[_Call] = []
        self._backward: list[_Call] = []
        self._have_gradient: set[int] = set()
        self._numbers = {id(parameter): number for number, parameter in enumerate(model.parameters())}
        self._route, self._is_timed = 0, False
        self._hooks: list[Any] = []
        for layer in model.sublayers(include_self=True):
            vars(layer)["_parameters"] = _Parameters(layer._parameters, self)
            self._hooks.append(layer.register_forward_pre_hook(self._enter))
            self._hooks.append(layer.register_forward_post_hook(self._leave, with_kwargs=True, always_call=True))

    @contextmanager
    def passes(self, timed: bool) -> Iterator[None]:
        """A block around one batch's passes, after which no weight is whole."""
        self.check_in_charge()
        self._forward.append(_Call())
        self._have_gradient, self._is_timed = set(), timed
        try:
            yield
        finally:
            self._is_timed = False
            for call in (self._forward.pop(), *self._backward):
                self._release(call)
            self._backward = []

    def use(self, parameter: Any) -> None:
        """Keep a parameter whole until the innermost running layer returns."""
        if self._forward and parameter in self._weights and id(parameter) not in self._forward[-1].weights:
            self._forward[-1].weights[id(parameter)] = parameter
            self._gather(parameter)

    def note_gradient(self, parameter: paddle.Tensor) -> None:
        self._have_gradient.add(id(parameter))

    def take_route(self) -> int:
        """A checksum of what was gathered in training since the last call."""
        route, self._route = self._route, 0
        return route

    def check_in_charge(self) -> None:
        if not self._hooks:
            raise UserError(
                "Under sharding=stage3 a model belongs to the last Trainer that was given it. Use that one."
            )

    def end(self, model: paddle.nn.Layer) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        for layer in model.sublayers(include_self=True):
            vars(layer)["_parameters"] = OrderedDict(layer._parameters.items())
        for parameter in model.parameters():
            if parameter in self._weights:
                self._weights.make_whole(parameter)

    def _enter(self, layer: paddle.nn.Layer, inputs: Any) -> None:
        self._forward.append(_Call())
        for parameter in layer._parameters.values():
            self.use(parameter)

    def _leave(self, layer: paddle.nn.Layer, args: Any, kwargs: Any, outputs: Any) -> None:
        call = self._forward.pop()
        self._release(call)
        if not call.weights or not paddle.is_grad_enabled():
            return
        used = (*layer.parameters(), *call.weights.values())
        call.trained = frozenset(id(parameter) for parameter in used if not parameter.stop_gradient)
        for tensor in _differentiable(outputs):
            self._on_gradient(tensor, lambda: self._enter_backward(call))
        for tensor in _differentiable((args, kwargs)):
            call.inputs_left += self._on_gradient(tensor, lambda: setattr(call, "inputs_left", call.inputs_left - 1))

    def _enter_backward(self, call: _Call) -> None:
        if call in self._backward:
            return
        for earlier in [each for each in self._backward if each.inputs_left <= 0]:
            if earlier.trained <= self._have_gradient:
                self._backward.remove(earlier)
                self._release(earlier)
        self._backward.append(call)
        # Under recompute, a parameter gets a gradient from each of its calls.
        self._have_gradient -= call.trained
        for parameter in call.weights.values():
            self._gather(parameter)

    def _on_gradient(self, tensor: paddle.Tensor, action: Callable[[], None]) -> bool:
        """A parameter is left alone, since its hooks would pile up."""
        if id(tensor) in self._numbers:
            return False
        tensor.register_hook(lambda gradient: action())
        return True

    def _gather(self, parameter: paddle.Tensor) -> None:
        if self._is_timed:
            self._route = zlib.crc32(self._numbers[id(parameter)].to_bytes(4, "little"), self._route)
        with timed_apart("all-reduce") if self._is_timed else nullcontext():
            self._weights.gather(parameter)

    def _release(self, call: _Call) -> None:
        for parameter in call.weights.values():
            self._weights.release(parameter)


def make_whole(model: paddle.nn.Layer) -> None:
    """Undo the stage 3 of an earlier Trainer, if there was one. Every rank must call it."""
    if isinstance(model._parameters, _Parameters):
        model._parameters.gathering.end(model)


class _Parameters(OrderedDict[str, Any]):
    """A layer's table of parameters, in which Paddle looks `layer.weight` up."""

    def __init__(self, parameters: Mapping[str, Any], gathering: Gathering) -> None:
        super().__init__(parameters)
        self.gathering = gathering

    def __getitem__(self, name: str) -> Any:
        parameter = super().__getitem__(name)
        self.gathering.use(parameter)
        return parameter

    # An OrderedDict may serve these through __getitem__, and listing parameters must not gather them.
    def items(self) -> Any:
        return [(name, self.get(name)) for name in self]

    def values(self) -> Any:
        return [self.get(name) for name in self]


def _differentiable(value: Any) -> Iterator[paddle.Tensor]:
    if isinstance(value, paddle.Tensor):
        if not value.stop_gradient:
            yield value
    elif isinstance(value, Mapping):
        yield from _differentiable(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _differentiable(item)
    elif dataclasses.is_dataclass(value):
        yield from _differentiable([getattr(value, field.name) for field in dataclasses.fields(value)])
