"""The number formats of an update."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

__all__ = ["Precision"]


class Precision:
    """The model's own precision, with no casting and no loss scaling."""

    amp_dtype: str | None = None
    scaler: Any = None

    def autocast(self) -> AbstractContextManager[None]:
        return nullcontext()
