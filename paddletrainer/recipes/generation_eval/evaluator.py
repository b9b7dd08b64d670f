"""Generates and scores the answers of one evaluation. Paddle is imported only when an evaluation runs."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from paddletrainer.data.tokenizer import Tokenizer
from paddletrainer.data.tuning.example import IGNORED
from paddletrainer.errors import UserError
from paddletrainer.io.atomic import atomic_file
from paddletrainer.models.generation.decoding import Decoding
from paddletrainer.monitoring.messages import warn_once
from paddletrainer.monitoring.results import warning_if_unwritten
from paddletrainer.recipes.generation_eval.arguments import GenerationArguments
from paddletrainer.recipes.generation_eval.metrics import BUILT_IN, BuiltInMetric
from paddletrainer.recipes.generation_eval.own_metrics import OwnMetric, as_scores, name_of
from paddletrainer.recipes.generation_eval.questions import Question, closing_tokens, questions_in, split_at_stops
from paddletrainer.recipes.stop_tokens import stop_ids
from paddletrainer.state import EvalPrediction

if TYPE_CHECKING:
    from paddletrainer.trainer import Trainer

OUTPUT_FILE = "generated_output.json"
CUT_ANSWERS = "cut_answers"
_LEAST_NEW_TOKENS = 32
_INSTALL = "pip install 'paddletrainer[metrics]'"
_Ids = list[int] | np.ndarray


class _Outcome(NamedTuple):
    """One answered question. No list of ids has its stop token."""

    prompt: _Ids
    answer: _Ids
    reference: _Ids
    is_cut: bool


class GenerationEvaluator:
    """Building it checks the settings, so that a missing library or function is reported before training starts.

    `compute_metrics` gets the ids of the answers and of the references. With `pairs`, the rows hold preference pairs.
    """

    def __init__(
        self,
        settings: GenerationArguments,
        tokenizer: Tokenizer | None,
        compute_metrics: Callable[[EvalPrediction], Any] | None = None,
        pairs: bool = False,
    ) -> None:
        if tokenizer is None:
            raise UserError(
                "eval_with_do_generation scores text, but the model has no tokenizer.json. Set tokenizer_name_or_path."
            )
        self._settings, self._tokenizer, self._pairs = settings, tokenizer, pairs
        self.compute_metrics = compute_metrics
        self._built_in = _built_in_metrics(settings.generation_metrics)
        self._own = [OwnMetric(each) for each in settings.generation_metrics or () if not _is_built_in(each)]
        self._has_warned_of_cuts = False

    @property
    def metric_names(self) -> tuple[str, ...] | None:
        """The metrics that an evaluation adds, or None if a function of the user's own may add any."""
        if self._own or self.compute_metrics:
            return None
        return *(name for metric in self._built_in for name in metric.names), CUT_ANSWERS

    def identity(self) -> dict[str, Any]:
        """Return the settings that change the answers. Scores from before a change cannot be compared with new ones."""
        return {name: getattr(self._settings, name) for name in ("max_new_tokens", "top_k", "top_p")}

    def evaluate(self, trainer: "Trainer", loader: Any, prefix: str, max_batches: int = -1) -> dict[str, float]:
        """Return the metrics of the rows that the loss was computed on. Every rank must call it, and gets the same."""
        from paddletrainer.checkpoint.agreement import together
        from paddletrainer.distributed import rng

        world, scores = trainer.engine.topology.world, {}
        with trainer.loop_internals.scope, rng.preserved():  # A user's function may draw random numbers.
            outcomes = self._answer(trainer, _evaluated_rows(trainer, loader, max_batches))
            with together(world):
                if world.rank == 0:
                    if self._settings.save_generation_output:
                        name = OUTPUT_FILE if prefix == "eval" else f"{prefix}_{OUTPUT_FILE}"
                        self._save(Path(trainer.args.output_dir, name), outcomes)
                    scores = self._score(outcomes, prefix)
            return world.broadcast_object(scores)

    def _answer(self, trainer: "Trainer", rows: list[Mapping[str, np.ndarray]]) -> list[_Outcome]:
        from paddletrainer.recipes.generation_eval.answering import answer

        questions, settings = questions_in(rows, self._pairs), self._settings
        special_ids = {id for id, token in self._tokenizer.backend.get_added_tokens_decoder().items() if token.special}
        stops = {*stop_ids(trainer.model.config, self._tokenizer), *closing_tokens(questions, special_ids)}
        questions = list(split_at_stops(questions, stops))
        limit = settings.max_new_tokens or max(_LEAST_NEW_TOKENS, *(2 * len(each.reference) for each in questions))
        decoding = Decoding(
            limit, settings.top_k != 1, top_k=settings.top_k, top_p=settings.top_p, eos_token_id=sorted(stops)
        )
        _warn_of_unmatchable(questions, stops, limit)
        outcomes = [
            _Outcome(prompt, each.text_ids, reference[:-1] if reference[-1] in stops else reference, each.is_cut)
            for (prompt, reference), each in zip(questions, answer(trainer, questions, decoding), strict=True)
        ]
        if (cut := sum(outcome.is_cut for outcome in outcomes)) and not self._has_warned_of_cuts:
            self._has_warned_of_cuts = True
            warn_once(
                f"{cut} of {len(outcomes)} generated answers did not end within max_new_tokens ({limit}), and are "
                f"scored as they were cut. Each evaluation logs their share as {CUT_ANSWERS}."
            )
        return outcomes

    def _score(self, outcomes: list[_Outcome], prefix: str) -> dict[str, float]:
        scores: dict[str, float] = {}
        for results in self._results(outcomes):
            for name, value in results.items():
                if (key := f"{prefix}_{name.removeprefix(f'{prefix}_')}") in scores:
                    raise UserError(
                        f"Two metrics of the generated answers are named {name}. Give yours another name, or leave "
                        "the other out of generation_metrics."
                    )
                scores[key] = value
        return scores

    def _results(self, outcomes: list[_Outcome]) -> Iterator[dict[str, float]]:
        prompts, answers, references, cuts = zip(*outcomes, strict=True)
        texts = self._decoded(answers), self._decoded(references)
        yield from (metric(*texts) for metric in self._built_in)
        yield from (metric(*texts, self._decoded(prompts)) for metric in self._own)
        if function := self.compute_metrics:
            yield as_scores(function(EvalPrediction(_padded(answers), _padded(references))), name_of(function))
        yield {CUT_ANSWERS: sum(cuts) / len(cuts)}

    def _decoded(self, rows: Sequence[_Ids]) -> list[str]:
        """Special tokens stay in the text, since they may be the answer, as the labels of a classification are."""
        return [self._tokenizer.decode(ids) for ids in rows]

    def _save(self, path: Path, outcomes: list[_Outcome]) -> None:
        """Write JSON Lines with PaddleNLP's keys. A rerun of a finished run gets the same text, and changes no file."""
        rows = (
            dict(zip(("src", "output", "tgt"), self._decoded(outcome[:3]), strict=True), is_cut=outcome.is_cut)
            for outcome in outcomes
        )
        content = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()
        with warning_if_unwritten(path):
            if not path.is_file() or path.read_bytes() != content:
                path.parent.mkdir(parents=True, exist_ok=True)
                with atomic_file(path) as file:
                    file.write(content)


def _is_built_in(metric: Any) -> bool:
    return isinstance(metric, str) and metric in BUILT_IN


def _built_in_metrics(asked: Sequence[Any] | None) -> list[BuiltInMetric]:
    names = list(filter(_is_built_in, asked or BUILT_IN))
    missing = " and ".join(name for name in names if not BUILT_IN[name].is_installed)
    if missing and asked:
        raise UserError(f"generation_metrics has {missing}, for which a library is missing. Run: {_INSTALL}")
    if missing:
        warn_once(f"Generated answers are not scored by {missing}, for which a library is missing. Run: {_INSTALL}")
    return [BUILT_IN[name] for name in names if BUILT_IN[name].is_installed]


def _evaluated_rows(trainer: "Trainer", loader: Any, max_batches: int) -> list[Mapping[str, np.ndarray]]:
    """Under `distributed_dataloader`, only the first rank of those that run one model has a loader."""
    args, topology, rows = trainer.args, trainer.engine.topology, []
    if args.should_load_dataset:
        count, batch_size = len(loader.dataset), args.per_device_eval_batch_size * topology.dataset_ranks.size
        rows = [loader.dataset[i] for i in range(min(count, max_batches * batch_size) if max_batches > 0 else count)]
    return topology.model.broadcast_object(rows) if args.distributed_dataloader else rows


def _warn_of_unmatchable(questions: list[Question], stops: set[int], limit: int) -> None:
    references = [question.reference for question in questions]
    if unended := sum(reference[-1] not in stops for reference in references):
        warn_once(
            f"{unended} of {len(references)} reference answers do not end with a stop token, as happens when the "
            "length limit of the rows cuts them. Generated answers are scored against the part that is there."
        )
    if long := sum(len(reference) > limit for reference in references):
        warn_once(
            f"{long} of {len(references)} reference answers are longer than max_new_tokens ({limit}), so no generated "
            f"answer can reach their end. The longest has {max(map(len, references))} tokens."
        )


def _padded(rows: Sequence[_Ids]) -> np.ndarray:
    padded = np.full((len(rows), max(map(len, rows))), IGNORED, np.int64)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row
    return padded
