"""`import paddletrainer.takeover` moves the trainers of PaddleNLP and PaddleFormers onto this package's Trainer."""

from paddletrainer.compat.imports import LIBRARIES, when_imported
from paddletrainer.compat.rebasing import take_over

__all__: list[str] = []

for _library in LIBRARIES:
    when_imported(_library, take_over)
