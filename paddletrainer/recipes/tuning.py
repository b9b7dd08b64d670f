"""The base of the recipes that learn from rows, such as conversations or preference pairs."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from paddletrainer.backend.runtime import usable_cores
from paddletrainer.checkpoint.record import EVAL_DATA, TRAIN_DATA, RecordPart
from paddletrainer.data.tokenizer import Tokenizer
from paddletrainer.data.tuning.cache import cached_rows
from paddletrainer.data.tuning.example import Encoder
from paddletrainer.data.tuning.packing import Packing
from paddletrainer.data.tuning.rows import MappedRows
from paddletrainer.data.tuning.source import Source
from paddletrainer.errors import UserError
from paddletrainer.models import DecoderConfig
from paddletrainer.monitoring.messages import notice
from paddletrainer.recipes.arguments import RowArguments
from paddletrainer.recipes.recipe import Recipe
from paddletrainer.recipes.record import DIGEST_LENGTH, data_settings
from paddletrainer.recipes.splits import ChosenRows, SplitChooser
from paddletrainer.recipes.stop_tokens import with_stop_ids

if TYPE_CHECKING:
    from paddletrainer.trainer import Trainer


class TuningRecipe(Recipe):
    #: Whether a .txt file counts as one row of text.
    reads_documents: ClassVar[bool] = False

    #: The tokenized rows under "train", "dev" and "test", and what they were made from. An unused split is absent.
    splits: dict[str, MappedRows]
    sources: dict[str, Source]

    def __init__(self, parsed: Sequence[Any]) -> None:
        super().__init__(parsed)
        data = self.settings(RowArguments)
        self.args.dataloader_shuffle = self.args.dataloader_shuffle and data.random_shuffle
        seed = self.args.seed if self.args.dataloader_shuffle else None
        self.chooser = SplitChooser(data, seed, self.reads_documents, self.files)

    @abstractmethod
    def encoder(self, config: DecoderConfig, tokenizer: Tokenizer | None) -> Encoder:
        """Return the object that turns one row into tokens and labels."""

    def files(self, split: str) -> Sequence[Path]:
        """Return a split's files, if the recipe finds them in its own way. Otherwise the data settings name them."""
        return ()

    @property
    def row_length(self) -> int:
        return getattr(self.settings(RowArguments), self.length_setting)

    def used_splits(self) -> list[str]:
        flags = {"train": self.args.do_train, "dev": self.args.do_eval, "test": self.args.do_predict}
        return [split for split, is_used in flags.items() if is_used]

    def length_limit(self, config: DecoderConfig) -> int:
        """Return the most tokens of an example. A model with learned positions allows no more than it has."""
        positions = config.max_position_embeddings
        if config.rope is None and self.row_length > positions:
            notice(f"The model has {positions} positions, so that limits an example, and not {self.length_setting}.")
            return positions
        return self.row_length

    def use_rows(self, split: str, rows: Any, name: str = "train_dataset") -> None:
        """Take a split from rows in memory or from a path, and not from the settings. Each call adds a data set."""
        self.chooser.give(split, rows, name)

    def tokenize_rows(self, rows: Any, name: str = "eval_dataset", packs: bool = True) -> MappedRows:
        """Tokenize other rows or files as the test split would be, after `prepare`."""
        source = self._source("test", self.chooser.of_rows(rows, name), self._encoder, self.config)
        source = source if packs else replace(source, packing=Packing())
        tokenized = cached_rows(source, self.settings(RowArguments).data_cache)
        tokenized.counts.report(name)
        return tokenized

    def read_config(self) -> DecoderConfig:
        return self.start.read_config()

    def packing(self, split: str, config: DecoderConfig) -> Packing:
        data = self.settings(RowArguments)
        length = self.row_length if data.zero_padding else None
        if split != "train":
            return Packing(length)
        return Packing(length, data.greedy_zero_padding, bin_pool=data.packing_interval if data.binpacking else None)

    def source(self, split: str, encoder: Encoder, config: DecoderConfig) -> Source:
        return self._source(split, self.chooser.choose(split), encoder, config)

    def _source(self, split: str, chosen: ChosenRows, encoder: Encoder, config: DecoderConfig) -> Source:
        workers = self.settings(RowArguments).dataset_num_proc or usable_cores()
        packing = self.packing(split, config)
        return Source(chosen.selection, encoder, packing, config.vocab_size, chosen.mixture, workers)

    def prepare(self) -> None:
        data, config = self.settings(RowArguments), self.read_config()
        self.start.check(config)
        self._encoder = encoder = self.encoder(config, self.start.read_tokenizer(data.chat_template))
        # All files are found first, so that a missing one is reported before any split is tokenized.
        self.sources = {split: self.source(split, encoder, config) for split in self.used_splits()}
        self.tokenizer, self.splits, problems = encoder.tokenizer, {}, []
        for split, source in self.sources.items():
            try:
                self.splits[split] = cached_rows(source, data.data_cache)
            except UserError as error:
                problems.append(str(error))
        if problems:
            raise UserError("\n".join(dict.fromkeys(problems)))
        self.config = with_stop_ids(config, self.splits["train"].counts.stop_ids) if self.args.do_train else config
        for split, rows in self.splits.items():
            rows.counts.report(split)
        if first := next(iter(self.splits.values()), None):
            notice(f"The first example, with its trained part in ⟦ ⟧:\n{first.counts.example}")

    def test_dataset(self, trainer: "Trainer") -> MappedRows:
        return self.splits["test"]

    def record_parts(self, trainer: "Trainer") -> dict[str, RecordPart]:
        settings = data_settings(self.settings(RowArguments), self.start, self.tokenizer)

        def part(split: str, *of_other_splits: str) -> RecordPart:
            if split not in self.splits:
                return RecordPart()
            source = self.sources[split]
            own = {name: value for name, value in settings.items() if not name.startswith(of_other_splits)}
            own["hub_commits"] = [each.commit for each in source.selection.data_sets if each.commit]
            own |= {"seed": source.mixture.seed} if source.mixture else {}
            return RecordPart({"digest": self.splits[split].digest[:DIGEST_LENGTH]}, own)

        train = part("train", "dev_dataset", "test_", "eval_", "max_eval_")
        return {TRAIN_DATA: train, EVAL_DATA: part("dev", "train_", "max_train_", "mix_")}


def required_tokenizer(tokenizer: Tokenizer | None, config: DecoderConfig) -> Tokenizer:
    """Refuse a model without a tokenizer, in a recipe whose rows are always text."""
    if tokenizer is None:
        raise UserError(f"{config.name_or_path} has no tokenizer.json. Set tokenizer_name_or_path.")
    return tokenizer
