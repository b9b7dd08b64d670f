"""The built-in metrics of generated answers. Each lies between 0 and 1, and more is better."""

import importlib
import unicodedata
from collections.abc import Callable, Sequence
from statistics import fmean
from types import SimpleNamespace
from typing import NamedTuple

from paddletrainer.data.chat.reasoning import CLOSE, OPEN, split_content


class BuiltInMetric(NamedTuple):
    compute: Callable[[Sequence[str], Sequence[str]], Sequence[float]]
    #: The names of the values that `compute` returns. Those of ROUGE and BLEU are PaddleNLP's.
    names: tuple[str, ...]
    #: The module that `compute` imports from the extra `metrics`.
    library: str | None = None

    def __call__(self, predictions: Sequence[str], references: Sequence[str]) -> dict[str, float]:
        """Score the answers without their reasoning, and without the white space around them."""
        # A model that never ends its reasoning has given no answer.
        predictions = ["" if text.lstrip().startswith(OPEN) and CLOSE not in text else text for text in predictions]
        answers = ([split_content(text)[1].strip() for text in texts] for texts in (predictions, references))
        return dict(zip(self.names, self.compute(*answers), strict=True))

    @property
    def is_installed(self) -> bool:
        try:
            return self.library is None or bool(importlib.import_module(self.library))
        except ImportError:
            return False


def _exact_match(predictions: Sequence[str], references: Sequence[str]) -> list[float]:
    return [fmean(prediction == reference for prediction, reference in zip(predictions, references, strict=True))]


def _rouge(predictions: Sequence[str], references: Sequence[str]) -> list[float]:
    """Return the mean F1 scores of ROUGE-1, ROUGE-2 and ROUGE-L."""
    from rouge_score.rouge_scorer import RougeScorer

    kinds = ["rouge1", "rouge2", "rougeL"]
    scorer = RougeScorer(kinds, tokenizer=SimpleNamespace(tokenize=_rouge_words))
    scores = [
        scorer.score(reference, prediction) for prediction, reference in zip(predictions, references, strict=True)
    ]
    return [fmean(score[kind].fmeasure for score in scores) for kind in kinds]


def _bleu(predictions: Sequence[str], references: Sequence[str]) -> list[float]:
    """Return the BLEU-4 of the whole corpus. If no answer has four words, the longest n-grams that occur count."""
    from sacrebleu.metrics import BLEU

    has_cjk = any(_is_cjk(character) for text in references for character in text)
    bleu = BLEU(tokenize="zh" if has_cjk else "13a", effective_order=True, force=True)
    score = bleu.corpus_score([*map(_spaced, predictions)], [[*map(_spaced, references)]]).score
    return [min(score / 100, 1.0)]  # A perfect score is rounded to a little over 100.


def _rouge_words(text: str) -> list[str]:
    """Split as rouge-score does, but keep the letters of all scripts. Its own tokenizer drops all but a to z."""
    kept = (character if unicodedata.category(character)[0] in "LMN" else " " for character in text.lower())
    return _spaced("".join(kept)).split()


def _spaced(text: str) -> str:
    """Make each Chinese, Japanese or Korean character a word of its own."""
    return "".join(f" {character} " if _is_cjk(character) else character for character in text)


def _is_cjk(character: str) -> bool:
    return unicodedata.east_asian_width(character) == "W" and character.isalnum()


BUILT_IN = {
    "exact_match": BuiltInMetric(_exact_match, ("exact_match",)),
    "rouge": BuiltInMetric(_rouge, ("rouge1", "rouge2", "rougel"), "rouge_score.rouge_scorer"),
    "bleu": BuiltInMetric(_bleu, ("bleu4",), "sacrebleu.metrics"),
}
