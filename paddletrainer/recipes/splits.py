"""The tokenized splits of a recipe that learns from rows."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from paddletrainer.data.tokenizer import Tokenizer
from paddletrainer.data.tuning.cache import Source, cached_rows
from paddletrainer.data.tuning.example import Encoder
from paddletrainer.data.tuning.packing import Packing
from paddletrainer.data.tuning.rows import MappedRows
from paddletrainer.errors import UserError
from paddletrainer.logs import notice
from paddletrainer.models import DecoderConfig
from paddletrainer.recipes.arguments import RecipeArguments, RowArguments


@dataclass(frozen=True)
class Prepared:
    """All that a run needs but the weights. A split that it does not use is None."""

    config: DecoderConfig
    tokenizer: Tokenizer | None
    train: MappedRows | None = None
    dev: MappedRows | None = None
    test: MappedRows | None = None

    def report(self) -> None:
        splits = {name: rows for name in ("train", "dev", "test") if (rows := getattr(self, name))}
        for name, rows in splits.items():
            rows.counts.report(name)
        notice(f"The first example, with its trained part in ⟦ ⟧:\n{next(iter(splits.values())).counts.example}")


def prepare_splits(
    config: DecoderConfig,
    encoder: Encoder,
    files_of: Callable[[str], list[Path]],
    row_length: int,
    data: RowArguments,
    args: RecipeArguments,
) -> Prepared:
    """Tokenize the splits that the run uses. The problems of all of them are raised together."""
    is_used = {"train": args.do_train, "dev": args.do_eval, "test": args.do_predict}
    splits, problems = {}, []
    # A missing file is told before another split has taken its time.
    for split, files in [(split, files_of(split)) for split in is_used if is_used[split]]:
        packing = Packing(row_length if data.zero_padding else None, data.greedy_zero_padding and split == "train")
        source = Source(files, data.data_encoding, encoder, packing, config.vocab_size)
        try:
            splits[split] = cached_rows(source, data.data_cache)
        except UserError as error:
            problems.append(str(error))
    if problems:
        raise UserError("\n".join(dict.fromkeys(problems)))
    return Prepared(config, encoder.tokenizer, **splits)


def within_positions(name: str, length: int, config: DecoderConfig) -> int:
    """The length, held to the positions that the model has learned, if it has a table of them."""
    if config.rope is None and length > config.max_position_embeddings:
        notice(f"The model has {config.max_position_embeddings} positions, so that limits an example, and not {name}.")
        return config.max_position_embeddings
    return length
