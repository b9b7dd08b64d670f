"""PaddleNLP's `trainer.compression_args`."""

from paddletrainer.compat.arguments import CompressionArguments

__all__ = ["CompressionArguments"]
