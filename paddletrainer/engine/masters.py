"""What the optimizers update on this rank, and the gradients that go with it, in float32 or wider."""

from collections.abc import Collection, Mapping

import paddle
from paddle.base.framework import EagerParamBase

from paddletrainer.engine.gradients import alias, drop_gradient, gradient_of, is_16_bit

__all__ = ["Masters", "stand_in"]


def stand_in(parameter: paddle.Tensor, values: paddle.Tensor) -> paddle.Tensor:
    """A parameter of `values` that an optimizer takes for `parameter`: its state and its decay go by Paddle's name."""
    other = EagerParamBase(values.shape, values.dtype, name=parameter.name)
    values._share_buffer_to(other)
    other.optimize_attr, other.regularizer = parameter.optimize_attr, parameter.regularizer
    return other


class Masters:
    """Each of the `held` weights is its own master, unless it has 16 bits and is trained. Then a float32 copy is."""

    def __init__(self, held: Mapping[str, paddle.Tensor], parameters: Mapping[str, paddle.Tensor]) -> None:
        self._held, self._parameters = held, parameters
        self.start_afresh()

    def start_afresh(self) -> None:
        self._narrow = {name for name, weight in self._held.items() if is_16_bit(weight)}
        self._with_main_grad = {name for name, weight in self._held.items() if hasattr(weight, "main_grad")}
        self._slices = {name: weight for name, weight in self._held.items() if weight is not self._parameters[name]}
        self._copies: dict[str, paddle.Tensor] = {}
        self._wide_gradients: dict[str, paddle.Tensor] = {}

    def weights(self) -> dict[str, paddle.Tensor]:
        return {**self._held, **self.copies()}

    def stand_ins(self) -> dict[str, paddle.Tensor]:
        """The masters that are not the parameters that the optimizers were given."""
        return {**self._slices, **self.copies()}

    def copies(self) -> dict[str, paddle.Tensor]:
        """The masters that are not the weights themselves. A frozen weight gets its own only once it is unfrozen."""
        for name in self._narrow - self._copies.keys():
            if not self._parameters[name].stop_gradient:
                self.make(name)
        return self._copies

    def make(self, name: str) -> paddle.Tensor:
        """The master of a weight, frozen or not."""
        if name in self._narrow and name not in self._copies:
            self._copies[name] = stand_in(self._parameters[name], self._held[name].detach().astype("float32"))
        return self._copies.get(name, self._held[name])

    def gradients(self, names: Collection[str]) -> dict[str, paddle.Tensor]:
        """The live gradients of those of `names` that are held here. One of 16 bits is widened on first use."""
        found = {name: gradient_of(weight) for name, weight in self._held.items() if name in names}
        for name in self._narrow & found.keys():
            if name not in self._wide_gradients and (gradient := found[name]) is not None and is_16_bit(gradient):
                self._wide_gradients[name] = gradient.astype("float32")
        return {name: self._wide_gradients.get(name, each) for name, each in found.items() if each is not None}

    def attach(self, gradients: Mapping[str, paddle.Tensor]) -> None:
        """Put the gradients where optimizers look for them, in `grad` of the masters."""
        for name in (self._narrow | self._with_main_grad) & gradients.keys():
            self.make(name)._copy_gradient_from(alias(gradients[name]))
        for name, wide in self._wide_gradients.items():  # for observers that read the weight's own
            narrow = self._held[name]._grad_ivar()
            narrow.copy_(wide.astype(narrow.dtype), False)

    def detach(self) -> None:
        for master in self._copies.values():
            drop_gradient(master)
        for name in self._with_main_grad:
            if self._held[name]._grad_ivar() is not None:
                self._held[name].clear_gradient(False)

    def swap_wide_gradients(self, others: dict[str, paddle.Tensor]) -> dict[str, paddle.Tensor]:
        """Replace the widened gradients, which hold for one window only, and return those that were there."""
        earlier, self._wide_gradients = self._wide_gradients, others
        return earlier

    def write_weights(self, names: Collection[str]) -> None:
        """Round these masters into their weights."""
        for name, master in self._copies.items():
            if name in names:
                _overwrite(self._held[name], master)

    def read_weights(self) -> None:
        for name, master in self._copies.items():
            _overwrite(master, self._held[name])


@paddle.no_grad()
def _overwrite(target: paddle.Tensor, source: paddle.Tensor) -> None:
    paddle.assign(source.astype(target.dtype), target)
