"""PaddleNLP's `trainer.argparser`."""

from paddletrainer.arguments import PdArgumentParser, strtobool

__all__ = ["PdArgumentParser", "strtobool"]
