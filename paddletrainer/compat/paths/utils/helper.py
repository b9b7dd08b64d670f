"""PaddleNLP's `trainer.utils.helper`."""

from paddletrainer.backend.nested import to_arrays as nested_numpify
from paddletrainer.compat.helpers import nested_concat, nested_detach, nested_truncate
from paddletrainer.compat.names import lookup

__all__ = ["nested_concat", "nested_detach", "nested_numpify", "nested_truncate"]
__getattr__ = lookup(__name__)
