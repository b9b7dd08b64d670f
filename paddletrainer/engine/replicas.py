"""How the data ranks share gradients, optimizer state and weights."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext

import paddle

__all__ = ["Replicas"]


class Replicas:
    """The policy of a single data rank, which has nothing to share."""

    # Whether forward and backward passes communicate, so that every data rank must run equally many.
    in_lockstep = False

    def micro_batch(self, is_last: bool) -> AbstractContextManager[None]:
        return nullcontext()

    def reduce(self, parameters: Mapping[str, paddle.Tensor], used: set[str]) -> set[str]:
        """Average the gradients over the data ranks, and return the names that any of them used."""
        return used
