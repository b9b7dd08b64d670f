"""The settings of `generate`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Any

from paddletrainer.errors import UserError
from paddletrainer.models.settings import SettingsReader


@dataclass(frozen=True)
class Decoding:
    """Decoding is greedy unless `do_sample`. Sampling applies `temperature`, then `top_k` (0 is off), then `top_p`.

    The ids default to those of the model's folder. Without a `seed`, sampling follows Paddle's generator. With a list
    of one seed for each row, what a row samples does not depend on its batch.
    """

    max_new_tokens: int = 20
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    eos_token_id: int | Sequence[int] | None = None
    pad_token_id: int | None = None
    seed: int | Sequence[int] | None = None

    @classmethod
    def of(cls, keywords: dict[str, Any]) -> "Decoding":
        """Read the keywords of `generate`. They may be PaddleNLP's, whose `max_length` also counts only new tokens."""
        given = SettingsReader(keywords, "The call of generate")
        given.ignore(["use_cache", "bos_token_id", *(field.name for field in fields(cls))])
        given.choice("num_beams", 1)
        given.choice("num_return_sequences", 1)
        strategy = given.choice("decode_strategy", "greedy_search", "sampling")
        decoding = cls(
            max_new_tokens=given.count("max_new_tokens", given.count("max_length", cls.max_new_tokens), least=0),
            do_sample=given.flag("do_sample", strategy == "sampling"),
            temperature=given.number("temperature", 1.0),
            top_k=given.count("top_k", 0, least=0),
            top_p=given.number("top_p", 1.0),
            repetition_penalty=given.number("repetition_penalty", 1.0),
            eos_token_id=given.get("eos_token_id", None),
            pad_token_id=given.count("pad_token_id", None, least=0),
            seed=_seed(keywords.get("seed")),
        )
        if decoding.top_p > 1:
            raise UserError(f"top_p is {decoding.top_p}. It must be above 0 and at most 1.")
        if unknown := given.unread():
            known = ", ".join(field.name for field in fields(cls))
            raise UserError(f"generate does not implement {unknown[0]}. It takes {known}.")
        return decoding


def prompt_seeds(seed: int, numbers: Iterable[int]) -> list[int]:
    """Give each prompt a seed by its number, so that its answer depends neither on its batch nor on its rank."""
    return [(seed << 32) + number for number in numbers]


def _seed(given: Any) -> Any:
    if isinstance(given, list | tuple):
        return [_seed(each) for each in given]
    return SettingsReader({"seed": given}, "The call of generate").count("seed", None, least=0)
