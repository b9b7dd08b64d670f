"""PaddleNLP's `trainer.utils`."""

from paddletrainer.compat.helpers import add_start_docstrings

__all__ = ["add_start_docstrings"]
