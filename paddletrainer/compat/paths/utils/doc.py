"""PaddleNLP's `trainer.utils.doc`."""

from paddletrainer.compat.helpers import add_start_docstrings

__all__ = ["add_start_docstrings"]
