"""PaddleNLP's `trainer.training_args_seq2seq`."""

from paddletrainer.compat.arguments import Seq2SeqTrainingArguments

__all__ = ["Seq2SeqTrainingArguments"]
