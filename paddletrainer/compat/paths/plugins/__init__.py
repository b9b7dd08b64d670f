"""PaddleNLP's `trainer.plugins`."""
