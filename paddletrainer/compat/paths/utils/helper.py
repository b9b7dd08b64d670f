"""PaddleNLP's `trainer.utils.helper`."""

from paddletrainer.compat.helpers import nested_concat, nested_detach, nested_truncate
from paddletrainer.nested import to_arrays as nested_numpify

__all__ = ["nested_concat", "nested_detach", "nested_numpify", "nested_truncate"]
