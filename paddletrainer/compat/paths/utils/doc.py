"""PaddleNLP's `trainer.utils.doc`."""

from paddletrainer.compat.helpers import add_start_docstrings
from paddletrainer.compat.names import lookup

__all__ = ["add_start_docstrings"]
__getattr__ = lookup(__name__)
