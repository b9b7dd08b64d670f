"""The metric that chooses the best model."""

import math
from collections.abc import Mapping
from typing import Any

from paddletrainer.arguments import TrainingArguments
from paddletrainer.errors import UserError

__all__ = ["find_score", "improvement", "require_score"]


def find_score(args: TrainingArguments, metrics: Mapping[str, Any]) -> float | None:
    name = args.metric_for_best_model or "loss"
    score = metrics.get(name if name.startswith("eval_") else f"eval_{name}")
    return None if score is None else float(score)


def require_score(args: TrainingArguments, metrics: Mapping[str, Any]) -> float:
    score = find_score(args, metrics)
    if score is None:
        names = ", ".join(sorted(name for name in metrics if name.startswith("eval_")))
        raise UserError(f'metric_for_best_model="{args.metric_for_best_model}" is none of the metrics: {names}.')
    return score


def improvement(args: TrainingArguments, score: float, best: float | None) -> float:
    """By how much `score` beats `best`. Any number beats no score, and NaN beats nothing."""
    if math.isnan(score):
        return -math.inf
    if best is None:
        return math.inf
    return score - best if args.greater_is_better else best - score
