"""Counts the rows and tokens of a fine-tuning or preference set, without writing a cache."""

from dataclasses import dataclass, replace
from typing import Any

import tokenizers

from paddletrainer.data.conversations import Remarks
from paddletrainer.data.records import Record
from paddletrainer.data.tokenizer import Tokenizer
from paddletrainer.data.tuning.counts import Counts
from paddletrainer.data.tuning.example import Dropped, Encoder, Example
from paddletrainer.data.tuning.source import Source

TOKENIZED_AT_MOST = 1_000_000
_SKIPPED = Dropped("it was not tokenized")


@dataclass(frozen=True)
class Survey:
    """`counts` cover the rows that were tokenized. The fields of `unmeasured` further rows were checked."""

    counts: Counts
    unmeasured: int
    #: How many times as many rows an epoch has, because the data sets are mixed by weight.
    mixing: float = 1.0

    @property
    def batch_rows(self) -> int:
        """The number of rows after packing, assuming that the other rows are like the measured ones."""
        return round(self.counts.packed_rows * (1 + self.unmeasured / self.counts.rows) * self.mixing)

    @property
    def is_estimated(self) -> bool:
        return self.unmeasured > 0 or (
            self.mixing != 1 and self.counts.packed_rows != sum(self.counts.kept_by_data_set)
        )

    def __str__(self) -> str:
        counts = self.counts
        which = f"in the first {counts.rows:,}: " if self.unmeasured else ""
        return (
            f"{counts.rows + self.unmeasured:,} rows; {which}{counts.tokens:,} tokens ({counts.trained_tokens:,} "
            f"trained), {counts.cut_rows:,} rows cut, {counts.dropped_rows:,} dropped{counts.arrangement()}, "
            f"the longest of {counts.longest_row:,} tokens{counts.unused()}"
        )


def survey(source: Source) -> Survey:
    """Read every row as a run would, and tokenize the first. Problems are raised together."""
    counts = Counts()
    limited = replace(source, encoder=_LimitedEncoder(source.encoder), workers=1)
    for row in source.packing.rows(limited.examples(counts)):
        counts.packed_rows += 1
        counts.longest_row = max(counts.longest_row, sum(map(_tokens, row)))
    unmeasured = counts.dropped.pop(_SKIPPED.reason, 0)
    counts.rows -= unmeasured
    if source.mixture is None:
        return Survey(counts, unmeasured)
    sizes = counts.read_by_data_set if unmeasured else counts.kept_by_data_set
    counts.notes += source.mixture.describe(source.names, sizes)
    return Survey(counts, unmeasured, sum(source.mixture.draws(source.names, sizes)) / sum(sizes))


def rough_tokenizer() -> Tokenizer:
    """Make a tokenizer with one token for every four characters, for a model that has only a config."""
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"text": 0}, unk_token="text"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex(r"[\s\S]{1,4}"), "isolated")
    backend.add_special_tokens(["<end>"])
    template = (
        "{{ tools | tojson if tools }}{% for message in messages %}{{ message.name }}{{ message.content }}"
        "{{ message.tool_calls | tojson if message.tool_calls }}<end>{% endfor %}"
    )
    return Tokenizer(backend, eos_token="<end>", chat_template=template)


def _tokens(example: Example) -> int:
    return sum(len(sample.input_ids) for sample in example.samples)


class _LimitedEncoder:
    """Tokenizes the first rows, and only checks the fields of the others."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder, self._made = encoder, 0
        self.columns, self.tokenizer = encoder.columns, encoder.tokenizer

    def settings(self) -> list[Any]:
        return self._encoder.settings()

    def check(self, record: Record) -> Remarks:
        return self._encoder.check(record)

    def encode(self, record: Record) -> Example | Dropped:
        if self._made >= TOKENIZED_AT_MOST:
            return _SKIPPED._replace(remarks=self.check(record))
        result = self._encoder.encode(record)
        self._made += _tokens(result) if isinstance(result, Example) else 0
        return result
