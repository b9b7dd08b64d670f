"""PaddleNLP's `trainer.trainer_seq2seq`."""

from paddletrainer.compat.seq2seq import Seq2SeqTrainer

__all__ = ["Seq2SeqTrainer"]
