"""Counts the rows that were read, cut, dropped and packed, and reports them."""

import json
from dataclasses import dataclass, field
from itertools import groupby

from paddletrainer.data.tokenizer import Tokenizer
from paddletrainer.data.tuning.example import IGNORED, Dropped, Example, Sample
from paddletrainer.monitoring.messages import logger, notice

_SHOWN_RUNS = 8
_SHOWN_TOKENS = 120
_SHOWN_SAMPLES = 4
_MOST_REMARKS = 30


@dataclass
class Counts:
    """The `rows` of the files become `examples`. These are packed into `packed_rows`, of which batches are made."""

    rows: int = 0
    cut_rows: int = 0
    split_rows: int = 0
    examples: int = 0
    unshifted_rows: int = 0
    tokens: int = 0
    trained_tokens: int = 0
    packed_rows: int = 0
    longest_row: int = 0
    most_samples: int = 0
    example: str = ""
    dropped: dict[str, int] = field(default_factory=dict)
    warned: dict[str, int] = field(default_factory=dict)
    first_places: dict[str, str] = field(default_factory=dict)
    file_warnings: list[str] = field(default_factory=list)
    unused_fields: list[str] = field(default_factory=list)
    stop_ids: list[int] = field(default_factory=list)
    split_cause: str = ""
    #: What the user's own settings leave out or repeat, in sentences.
    notes: list[str] = field(default_factory=list)
    read_by_data_set: list[int] = field(default_factory=list)
    kept_by_data_set: list[int] = field(default_factory=list)
    #: The rows that a mixture draws for an epoch, or 0 if each row is taken once.
    mixed_rows: int = 0
    #: The epochs over which a mixture's `packed_rows` are spread.
    epochs: int = 1

    @property
    def rows_per_epoch(self) -> int:
        return -(-self.packed_rows // self.epochs)

    @property
    def dropped_rows(self) -> int:
        return sum(self.dropped.values())

    def add(self, data_set: int, place: str, result: Example | Dropped, tokenizer: Tokenizer | None) -> None:
        self.rows += 1
        self.read_by_data_set[data_set] += 1
        for warning in result.remarks.warnings:
            self._tally(self.warned, warning, place)
        self.unused_fields = list(dict.fromkeys([*self.unused_fields, *result.remarks.unused_fields]))[:_MOST_REMARKS]
        if isinstance(result, Dropped):
            self._tally(self.dropped, result.reason, place)
            return
        self.kept_by_data_set[data_set] += 1
        self.examples += (parts := len(result.parts()))
        self.split_rows += parts > 1
        self.split_cause = result.split_cause if parts > 1 else self.split_cause
        self.stop_ids = sorted({*self.stop_ids, *result.stop_ids})
        self.cut_rows += result.is_cut
        self.unshifted_rows += result.was_unshifted
        self.tokens += sum(len(sample.input_ids) for sample in result.samples)
        self.trained_tokens += sum(sample.label_count for sample in result.samples)
        shown = result.samples[:_SHOWN_SAMPLES]
        self.example = self.example or "\n".join(f"  {marked(sample, tokenizer)}" for sample in shown)

    def warn_of_file(self, warning: str) -> None:
        """Keep a reader's warning, so that a run which finds the rows in the cache gives it too."""
        if warning not in self.file_warnings:
            self.file_warnings.append(warning)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def drops(self) -> list[str]:
        return [
            f"{count} of {self.rows} rows dropped, since {reason}. The first is at {self.first_places[reason]}."
            for reason, count in self.dropped.items()
        ]

    def warnings(self) -> list[str]:
        """Return all that was dropped, ignored or changed, in sentences."""
        unshifted = (
            f"{self.unshifted_rows} rows have unshifted labels, as Hugging Face writes them. "
            "They are shifted by one, so that each position learns the next token."
        )
        remarks = [
            f"In {count} of {self.rows} rows, {warning} The first is at {self.first_places[warning]}."
            for warning, count in self.warned.items()
        ]
        return [*self.file_warnings, *self.drops(), *[unshifted] * bool(self.unshifted_rows), *remarks]

    def arrangement(self) -> str:
        """Say how the rows were split and packed, as the end of a sentence."""
        split = f", {self.split_rows} split {self.split_cause}, which makes {self.examples} samples"
        mixed = f", mixed into an epoch of {self.mixed_rows} rows"
        packed = f", packed into {self.rows_per_epoch} rows"
        is_packed = self.rows_per_epoch != (self.mixed_rows or self.examples)
        return split * bool(self.split_rows) + mixed * bool(self.mixed_rows) + packed * is_packed

    def unused(self) -> str:
        listed = json.dumps(self.unused_fields, ensure_ascii=False)[1:-1]
        return f". Fields that are not used: {listed}" if listed else ""

    def report(self, split: str) -> None:
        notice(
            f"{split} data: {self.rows} rows, {self.tokens} tokens ({self.trained_tokens} trained), "
            f"{self.cut_rows} cut, {self.dropped_rows} dropped{self.arrangement()}{self.unused()}"
        )
        for note in self.notes:
            notice(f"{split} data: {note}")
        for warning in self.warnings():
            logger.warning(f"{split} data: {warning}")

    def _tally(self, counts: dict[str, int], text: str, place: str) -> None:
        if text in counts or len(counts) < _MOST_REMARKS:
            counts[text] = counts.get(text, 0) + 1
            self.first_places.setdefault(text, place)


def marked(sample: Sample, tokenizer: Tokenizer | None) -> str:
    """Return the sample on one line, with its trained parts in ⟦ ⟧."""
    following = [*sample.input_ids[1:], None]
    tokens = [(sample.input_ids[0], False)] + [
        (token if label == IGNORED else label, label != IGNORED)
        for token, label in zip(following, sample.labels, strict=True)
    ]

    def shown(ids: list[int]) -> str:
        if len(ids) > _SHOWN_TOKENS:
            return f"{shown(ids[: _SHOWN_TOKENS // 2])} … {shown(ids[-_SHOWN_TOKENS // 2 :])}"
        if tokenizer is None:
            return f" {' '.join(map(str, ids))} "
        # Escaped, so that line ends can be seen and the data cannot steer the terminal.
        return json.dumps(tokenizer.decode(ids), ensure_ascii=False)[1:-1].replace('\\"', '"')

    runs = [
        ("⟦{}⟧" if is_trained else "{}").format(shown([token for token, _ in run if token is not None]))
        for is_trained, run in groupby(tokens, key=lambda token: token[1])
    ]
    return "".join(runs[:_SHOWN_RUNS] + [" …"] * (len(runs) > _SHOWN_RUNS)).strip()
