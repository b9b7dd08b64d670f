"""PaddleNLP's `trainer.argparser`."""

from paddletrainer.arguments import PdArgumentParser, strtobool
from paddletrainer.compat.names import lookup

__all__ = ["PdArgumentParser", "strtobool"]
__getattr__ = lookup(__name__)
