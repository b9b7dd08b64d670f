"""The prompts and reference answers in tokenized rows. So the model gets the very tokens that it is trained on."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np


class Question(NamedTuple):
    """A prompt with the reference's tokens. In a chat, the prompt has the earlier replies as the row gives them."""

    prompt: np.ndarray
    reference: np.ndarray


def questions_in(rows: Iterable[Mapping[str, np.ndarray]], pairs: bool) -> list[Question]:
    """Return one question for each run of labels. Of `pairs`, only the chosen sample counts, which comes first."""
    questions = []
    for row in rows:
        starts = np.flatnonzero(row["position_ids"] == 0)[1:]
        samples = list(zip(np.split(row["input_ids"], starts), np.split(row["labels"], starts), strict=True))
        for ids, labels in samples[:: 2 if pairs else 1]:
            edges = np.flatnonzero(np.diff(labels >= 0, prepend=False, append=False))
            # The labels are shifted, so the prompt ends with the token that has the first label.
            questions += [Question(ids[: start + 1], labels[start:end]) for start, end in edges.reshape(-1, 2)]
    return questions


def closing_tokens(questions: list[Question], special_ids: Collection[int]) -> set[int]:
    """Return the special tokens that occur only at the end of references, such as one that ends a tool call."""
    inside = np.concatenate([question.reference[:-1] for question in questions])
    last = {int(question.reference[-1]) for question in questions}
    return last.intersection(special_ids).difference(np.unique(inside))


def split_at_stops(questions: Iterable[Question], stop_ids: Collection[int]) -> Iterator[Question]:
    """End each reference at its first stop token. What follows is another reply only if it has a stop token too."""
    for prompt, reference in questions:
        ends = np.flatnonzero(np.isin(reference, list(stop_ids))) + 1
        if not ends.size or ends[0] == len(reference):
            yield Question(prompt, reference)
            continue
        tokens = np.concatenate([prompt, reference])
        for start, end in zip([0, *ends[:-1]], ends, strict=True):
            yield Question(tokens[: len(prompt) + start], reference[start:end])
