"""What became of a data set's rows, in numbers and in words."""

import json
from dataclasses import dataclass, field
from itertools import groupby

from paddletrainer.data.records import Record
from paddletrainer.data.tokenizer import Tokenizer
from paddletrainer.data.tuning.example import IGNORED, Dropped, Example, Sample
from paddletrainer.logs import logger, notice

_SHOWN_RUNS = 8
_SHOWN_TOKENS = 120


@dataclass
class Counts:
    """`rows` are those of the files, and `packed_rows` those that batches are made of."""

    rows: int = 0
    cut_rows: int = 0
    unshifted_rows: int = 0
    tokens: int = 0
    trained_tokens: int = 0
    packed_rows: int = 0
    longest_row: int = 0
    most_samples: int = 0
    example: str = ""
    dropped: dict[str, int] = field(default_factory=dict)
    first_dropped: dict[str, str] = field(default_factory=dict)

    @property
    def dropped_rows(self) -> int:
        return sum(self.dropped.values())

    def add(self, record: Record, result: Example | Dropped, tokenizer: Tokenizer | None) -> None:
        self.rows += 1
        if isinstance(result, Dropped):
            self.dropped[result.reason] = self.dropped.get(result.reason, 0) + 1
            self.first_dropped.setdefault(result.reason, record.place)
            return
        self.cut_rows += result.is_cut
        self.unshifted_rows += result.was_unshifted
        self.tokens += sum(len(sample.input_ids) for sample in result.samples)
        self.trained_tokens += sum(sample.label_count for sample in result.samples)
        self.example = self.example or "\n".join(f"  {marked(sample, tokenizer)}" for sample in result.samples)

    def drops(self) -> list[str]:
        return [
            f"{count} of {self.rows} rows dropped, since {reason}. The first is at {self.first_dropped[reason]}."
            for reason, count in self.dropped.items()
        ]

    def report(self, split: str) -> None:
        packed = f", packed into {self.packed_rows} rows" if self.packed_rows < self.rows - self.dropped_rows else ""
        notice(
            f"{split} data: {self.rows} rows, {self.tokens} tokens ({self.trained_tokens} trained), "
            f"{self.cut_rows} cut, {self.dropped_rows} dropped{packed}"
        )
        for drop in self.drops():
            logger.warning(f"{split} data: {drop}")
        if self.unshifted_rows:
            logger.warning(
                f"{split} data: {self.unshifted_rows} rows have unshifted labels, as Hugging Face writes them. "
                "They were shifted by one, so that each position learns the next token."
            )


def marked(sample: Sample, tokenizer: Tokenizer | None) -> str:
    """The sample on one line, with its trained parts in ⟦ ⟧."""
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
