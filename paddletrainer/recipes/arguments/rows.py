"""The settings of the recipes that read rows of data."""

import math
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any

from paddletrainer.arguments import Settings, inert, refused, setting
from paddletrainer.arguments.values import Expected, convert
from paddletrainer.data.tuning.mixing import MOST_ROWS, STRATEGIES

CHAT_TEMPLATE_HELP = "A template's file, a folder that holds one, or the word none. Unset, it is the tokenizer's."
_ANY_LAYOUT = "The layout of each row is told from its fields."


def read_weights(value: Any) -> list[float]:
    """Read `0.8,0.2`, a list, or one number."""
    items = value if isinstance(value, list | tuple) else [value]
    try:
        weights = [convert(word, float) for item in items for word in str(item).replace(",", " ").split()]
    except Expected:
        weights = []
    if not any(weights) or not all(weight >= 0 for weight in weights) or not math.isfinite(sum(weights)):
        raise Expected("a weight for each data set, such as 0.8,0.2. None may be negative, and not all 0")
    return weights


def data_sets(default: str | None, help: str) -> Any:
    """Declare a setting that names data sets, joined by commas or as a list."""

    def read(value: Any) -> str:
        return ",".join(convert(name, str) for name in (value if isinstance(value, list | tuple) else [value]))

    return setting(default, help, read=read)


@dataclass
class RowArguments(Settings):
    """Data."""

    data_encoding: str = setting("utf-8", "The codec of the data files, such as gb18030 or utf-16.")
    data_cache: str | None = setting(None, "The folder for tokenized data. Unset, it is ~/.cache/paddletrainer/data.")
    chat_template: str | None = setting(None, CHAT_TEMPLATE_HELP)
    zero_padding: bool = setting(False, "Pack several examples into each row. Batch sizes then count packed rows.")
    greedy_zero_padding: bool = setting(False, "Pack training examples into the emptiest row, and not in file order.")
    _: KW_ONLY  # so that the fields of subclasses keep their positions
    train_dataset_prob: list[float] | None = setting(
        None, "A weight for each training data set, such as 0.8,0.2. Unset, they are equal.", read=read_weights
    )
    eval_dataset_prob: list[float] | None = setting(
        None, "A weight for each evaluation data set. 0 leaves one out. All others are read whole.", read=read_weights
    )
    mix_strategy: str = setting(
        "concat", "How the training data sets make an epoch. concat takes every row once.", choices=STRATEGIES
    )
    num_samples_each_epoch: int | None = setting(
        None,
        "The rows of an epoch under random. Unset, as many as it takes to read all.",
        at_least=1,
        at_most=MOST_ROWS,
    )
    random_shuffle: bool = setting(True, "If false, rows are mixed and trained in file order.")
    dev_share: float = setting(0.0, "The share of the training rows that becomes the dev split.", at_least=0, below=1)
    max_train_samples: int | None = setting(None, "Take only so many rows of each training data set.", at_least=1)
    max_eval_samples: int | None = setting(None, "Take only so many rows of each dev or test data set.", at_least=1)
    rename_columns: dict[str, str] | None = setting(None, 'New names for the rows\' fields: {"ask": "prompt"}.')
    dataset_num_proc: int | None = setting(None, "The processes that tokenize. Unset, one for each core.", at_least=1)
    binpacking: bool = setting(False, "Under zero_padding, pack the longest examples first, for the fullest rows.")
    packing_interval: int = setting(1000, "The examples that binpacking sorts at a time.", at_least=1)
    split_multi_turn: bool = inert(False, "For finetune. Here a row is not split at its turns.")
    truncate_packing: bool = inert(True, "For pretraining on text. Here packing cuts no example.")
    train_dataset_type: str | None = inert(None, _ANY_LAYOUT)
    eval_dataset_type: str | None = inert(None, _ANY_LAYOUT)
    padding_free: bool = inert(False, "No work is done on padding.")
    max_estimate_samples: int | None = inert(None, "The number of updates is counted, and not estimated.")
    dataset_type: str = refused(
        "iterable",
        "iterable and map are the same here. Files of tokens (pretrain, offline) are not rows.",
        when=lambda kind: kind.lower() not in ("iterable", "iterator", "map"),
        cure="Remove it, and give the rows in train_dataset_path. Their tokens are cached.",
    )

    def names_of(self, split: str) -> tuple[str, str | None]:
        """Return the setting that names the data sets of the split train, dev or test, and its value."""
        field = f"{split}_dataset_path"
        if not getattr(self, field, None) and getattr(self, "dataset_name_or_path", None):
            field = "dataset_name_or_path"
        return field, getattr(self, field, None)

    def find_problems(self) -> Iterator[str]:
        yield from super().find_problems()
        if self.dev_share and (path := getattr(self, "dev_dataset_path", None)):
            yield f"dev_share is {self.dev_share}, and dev_dataset_path is {path!r}. Keep one."
