"""Dynamic loss scaling. Paddle's own is off on a CPU, misses `main_grad`, and does not always share an overflow."""

from collections.abc import Callable, Mapping
from typing import Any

import paddle

from paddletrainer.engine.gradients import widened

__all__ = ["LossScaler"]

_GROWTH_INTERVAL = 2000
# A gradient that overflows even at this scale is not finite in any precision.
_LOWEST = 2.0**-14


class LossScaler:
    """Halves the scale when an update overflows, and doubles it after 2000 updates in a row that do not.

    The engine unscales, skips and adjusts. An overridden `training_step` needs only `scale`.
    """

    def __init__(self, initial: float, on_scale: Callable[[], None], unscale: Callable[[], Any]) -> None:
        self.value = float(initial)
        self._on_scale, self._unscale = on_scale, unscale
        self._good_updates = 0

    def scale(self, loss: paddle.Tensor) -> paddle.Tensor:
        self._on_scale()
        return widened(loss) * self.value

    def unscale_(self, optimizer: Any = None) -> None:
        """In `on_optimizer_begin`: unscale all gradients now, and not after the callbacks."""
        self._unscale()

    def back_off(self) -> bool:
        """Lower the scale after an overflow, or say that this can no longer help."""
        if self.value <= _LOWEST:
            return False
        self.value, self._good_updates = self.value / 2, 0
        return True

    def note_success(self) -> None:
        self._good_updates += 1
        if self._good_updates >= _GROWTH_INTERVAL:
            self.value, self._good_updates = self.value * 2, 0

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self.value, "incr_count": self._good_updates}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes the state of `paddle.amp.GradScaler` too, whose scale is an array."""
        scale = state["scale"]
        self.value = float(scale.item() if hasattr(scale, "item") else scale)
        self._good_updates = int(state.get("incr_count", 0))

    # What callbacks written for `paddle.amp.GradScaler` read.

    def is_enable(self) -> bool:
        return True

    @property
    def _scale(self) -> paddle.Tensor:
        return paddle.to_tensor([self.value])
