"""The tokens that a run's settings add to its tokenizer. Paddle is not needed."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from paddletrainer.data.tokenizer import Tokenizer
from paddletrainer.errors import UserError
from paddletrainer.io.tensor_maps import listed
from paddletrainer.models import DecoderConfig, LoRAConfig
from paddletrainer.models.weights.tables import tables_of
from paddletrainer.recipes.arguments import ModelArguments

_COMMENTS = ("#", "//")


@dataclass(frozen=True)
class NewTokens:
    """The special tokens get their ids first."""

    special: tuple[str, ...] = ()
    plain: tuple[str, ...] = ()
    #: The lines of the file that were taken as comments.
    comments: tuple[str, ...] = ()

    @classmethod
    def of(cls, source: ModelArguments) -> "NewTokens":
        lines = _lines(source.new_special_tokens_path) if source.new_special_tokens_path else []
        comments = tuple(line for line in lines if line.startswith(_COMMENTS))
        special = [
            *(line for line in lines if not line.startswith(_COMMENTS)),
            *(source.additional_special_tokens or ()),
        ]
        if source.new_special_tokens_path and len(comments) == len(lines):
            raise UserError(
                f"new_special_tokens_path is {source.new_special_tokens_path!r}, which holds no token. "
                "Write one on each line. A line that starts with # or // is a comment."
            )
        return cls(tuple(dict.fromkeys(special)), tuple(dict.fromkeys(source.new_tokens or ())), comments)

    def __bool__(self) -> bool:
        return bool(self.special or self.plain)

    def add_to(self, tokenizer: Tokenizer) -> None:
        if self.special:
            tokenizer.add_special_tokens({"additional_special_tokens": list(self.special)})
        tokenizer.add_tokens(self.plain)

    def new_ids(self, tokenizer: Tokenizer | None, rows: int) -> dict[str, int]:
        """Return the ids of the tokens that the tokenizer lacks, or for which a model of so many rows has none."""
        if tokenizer is None:
            raise UserError(
                f"The tokens {_shown([*self.special, *self.plain])} cannot be added, because the model has no "
                "tokenizer. Name one in tokenizer_name_or_path."
            )
        self.add_to(grown := copy.deepcopy(tokenizer))
        ids = {token: grown.convert_tokens_to_ids(token) for token in (*self.special, *self.plain)}
        return {token: row for token, row in ids.items() if row >= rows or tokenizer.backend.token_to_id(token) is None}

    def describe(self, new_ids: dict[str, int], adapter: LoRAConfig | None, config: DecoderConfig) -> str:
        sentences = []
        if new_ids:
            ids = _shown([f"{token} ({row})" for token, row in new_ids.items()])
            sentences.append(f"New tokens, with their ids: {ids}. Their rows start as the mean of the known ones.")
        if new_ids and adapter:
            sentences.append("So the embedding and the head are trained in full, and saved with the adapter.")
        if known := [token for token in (*self.special, *self.plain) if token not in new_ids]:
            sentences.append(f"The tokenizer has {_shown(known)} already, so their rows are kept.")
        if known and adapter and not set(tables_of(config)) <= set(adapter.saved_tensors(config)):
            sentences.append("To train those under LoRA, name embed_tokens and lm_head in modules_to_save.")
        if self.comments:
            sentences.append(f"These lines of new_special_tokens_path are comments: {_shown(self.comments)}.")
        return " ".join(sentences)


def _lines(name: str) -> list[str]:
    try:
        text = Path(name).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or "it is not UTF-8"
        raise UserError(f"new_special_tokens_path is {name!r}, which cannot be read: {reason}.") from None
    if "\0" in text or Path(name).suffix.lower() in (".json", ".yaml", ".yml"):
        raise UserError(
            f"new_special_tokens_path is {name!r}. It must be plain UTF-8 text, with one token on each line."
        )
    return [line for line in map(str.strip, text.split("\n")) if line]


def _shown(tokens: Iterable[str]) -> str:
    return listed(tokens, 10)
