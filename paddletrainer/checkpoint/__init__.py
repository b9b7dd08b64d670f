"""Checkpoints: writing them safely, finding them, and loading them on any layout.

docs/checkpoints.md describes the format. `reader` and `folders` need no Paddle, so `Checkpoints` is imported on use.
"""

from typing import TYPE_CHECKING, Any

from paddletrainer.checkpoint.folders import get_last_checkpoint

if TYPE_CHECKING:
    from paddletrainer.checkpoint.manager import Checkpoints

__all__ = ["Checkpoints", "get_last_checkpoint"]


def __getattr__(name: str) -> Any:
    if name != "Checkpoints":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from paddletrainer.checkpoint.manager import Checkpoints

    return Checkpoints
