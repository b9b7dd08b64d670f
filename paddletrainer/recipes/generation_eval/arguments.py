"""The settings of evaluation by generation."""

from dataclasses import dataclass, fields
from typing import Any

from paddletrainer.arguments import Settings, setting
from paddletrainer.arguments.values import Expected, choose, words
from paddletrainer.monitoring.messages import warn_once
from paddletrainer.recipes.generation_eval.metrics import BUILT_IN

_NAMED_FUNCTION = "a function, named as file.py:function or module:function"
_SPELLINGS = {spelling: name for name, metric in BUILT_IN.items() for spelling in (name, *metric.names)}


def _read_metrics(value: Any) -> list[Any]:
    metrics: list[Any] = []
    for item in value if isinstance(value, list | tuple) else [value]:
        # A list keeps a function's path whole, so that it may have spaces in it.
        is_whole = callable(item) or (isinstance(item, str) and ":" in item and item is not value)
        metrics += [item] if is_whole else map(_read_word, words(item))
    if not metrics:
        raise Expected(f"one or more of {', '.join(BUILT_IN)}, or {_NAMED_FUNCTION}")
    return [metric for index, metric in enumerate(metrics) if metric not in metrics[:index]]


def _read_word(word: str) -> str:
    try:
        return word if ":" in word else _SPELLINGS[choose(word, {name: name for name in _SPELLINGS})]
    except Expected as error:
        raise Expected(f"{_NAMED_FUNCTION}, or {error}") from None


@dataclass(kw_only=True)
class GenerationArguments(Settings):
    """Evaluation by generation."""

    eval_with_do_generation: bool = setting(False, "Each evaluation also generates answers, and scores them.")
    generation_metrics: list[str] | None = setting(
        None,
        "Any of exact_match, rouge, bleu, and your own functions as file.py:function. Unset, it is the first three.",
        read=_read_metrics,
    )
    max_new_tokens: int | None = setting(
        None,
        "The most tokens of a generated answer. Unset, it is twice the longest reference, and 32 at least.",
        at_least=1,
        at_most=1 << 20,
    )
    top_k: int = setting(1, "Sample answers from this many of the likeliest tokens. 1 is greedy, 0 is all.", at_least=0)
    top_p: float = setting(1.0, "Sample answers from the fewest tokens with this probability.", above=0, at_most=1)
    save_generation_output: bool = setting(False, "Write the answers to generated_output.json in output_dir.")

    def fill_in(self) -> None:
        super().fill_in()
        changed = [field.name for field in fields(GenerationArguments) if getattr(self, field.name) != field.default]
        if changed and not self.eval_with_do_generation:
            warn_once(f"eval_with_do_generation is false, so these settings have no effect: {', '.join(changed)}.")
        elif self.top_k == 1 and self.top_p < 1:
            warn_once("top_p has no effect, because top_k is 1, which is greedy. To sample, set top_k to 0.")
