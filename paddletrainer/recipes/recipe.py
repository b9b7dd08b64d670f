"""The steps that all recipes share. Paddle is imported only after the arguments and the data have been checked."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from paddletrainer.arguments import PdArgumentParser
from paddletrainer.checkpoint.record import EVAL_DATA, RecordPart
from paddletrainer.data.tokenizer import Tokenizer
from paddletrainer.errors import UserError
from paddletrainer.models import DecoderConfig
from paddletrainer.monitoring.messages import warn_once
from paddletrainer.recipes.arguments import LoRAArguments, ModelArguments, RecipeArguments, RowArguments
from paddletrainer.recipes.generation_eval.arguments import GenerationArguments
from paddletrainer.recipes.generation_eval.evaluator import GenerationEvaluator
from paddletrainer.recipes.output import RunFolder
from paddletrainer.recipes.record import attach_record
from paddletrainer.recipes.starting_model import StartingModel

if TYPE_CHECKING:
    from paddletrainer.models.causal_lm import CausalLM
    from paddletrainer.trainer import Trainer

Group = TypeVar("Group")
SPEED_METRICS = ("runtime", "samples_per_second", "steps_per_second")


class Recipe(ABC):
    """One run of a training job. A subclass says which data it reads and which Trainer it builds."""

    name: ClassVar[str]
    #: The dataclasses that a config file fills. The training arguments come last, because they import Paddle.
    arguments: ClassVar[tuple[type, ...]]
    #: The setting that limits the length of a row, and how many times longer than that limit a row can be.
    length_setting: ClassVar[str]
    length_factor: ClassVar[int] = 1
    #: The metrics of an evaluation, without `eval_`.
    metrics: tuple[str, ...] = ("loss",)
    #: Whether a row holds a chosen and a rejected answer.
    has_pairs: ClassVar[bool] = False
    #: The `compute_metrics` that a script has given to the recipe's Trainer.
    compute_metrics: Callable[..., Any] | None = None

    config: DecoderConfig
    tokenizer: Tokenizer | None

    def __init__(self, parsed: Sequence[Any]) -> None:
        self.parsed, self.args = parsed, parsed[-1]
        self.output = RunFolder(self.settings(RecipeArguments))
        lora = self.settings(LoRAArguments) if self.offers_lora else LoRAArguments()
        self.start = StartingModel(self.settings(ModelArguments), lora, self.output)

    @classmethod
    def main(cls, argv: list[str]) -> None:
        recipe = cls.from_command(argv, f"paddletrainer {cls.name}")
        recipe.run(recipe.set_up())

    @classmethod
    def from_command(cls, argv: list[str], prog: str = "paddletrainer") -> "Recipe":
        """Return the recipe that runs `[config] [--flag value ...]`."""
        return cls(cls.parse(argv, prog))

    @classmethod
    def parse(cls, argv: list[str], prog: str = "paddletrainer") -> Sequence[Any]:
        return PdArgumentParser(cls.arguments, prog=prog).parse_command(argv)

    @property
    def offers_lora(self) -> bool:
        return self._offers(LoRAArguments)

    @cached_property
    def generation(self) -> GenerationEvaluator | None:
        """What generates and scores answers in each evaluation, if the settings ask for that."""
        if not (self._offers(GenerationArguments) and self.settings(GenerationArguments).eval_with_do_generation):
            return None
        data = self.settings(RowArguments)
        if getattr(data, "autoregressive", False):
            raise UserError("eval_with_do_generation needs prompts, and rows have none under autoregressive. Drop one.")
        tokenizer = self.start.read_tokenizer(data.chat_template)
        return GenerationEvaluator(self.settings(GenerationArguments), tokenizer, self.compute_metrics, self.has_pairs)

    def _offers(self, kind: type) -> bool:
        return any(isinstance(group, kind) for group in self.parsed)

    def settings(self, kind: type[Group]) -> Group:
        """Return the parsed arguments of the given class."""
        return next(group for group in self.parsed if isinstance(group, kind))

    @abstractmethod
    def prepare(self) -> None:
        """Set `config` and `tokenizer`, check the run, and open the data. This must not load any weights."""

    @abstractmethod
    def build_trainer(self, model: "CausalLM") -> "Trainer": ...

    @abstractmethod
    def record_parts(self, trainer: "Trainer") -> dict[str, RecordPart]:
        """Describe the data and the loss, so that a resume notices when they change."""

    def test_dataset(self, trainer: "Trainer") -> Any:
        """Return the rows that `do_predict` evaluates."""
        raise UserError(f"do_predict is true, but {self.name} has no test data.")

    def set_up(self) -> "Trainer":
        """Prepare the data, and only then load the model. Every rank must call this."""
        self.check_best_model_metric()
        trainer = self.build_trainer(self.load_model())
        self.finish_set_up(trainer)
        return trainer

    def load_model(self) -> "CausalLM":
        """The steps of `set_up` before there is a Trainer."""
        self.generation  # noqa: B018  (it reports a missing library before the data is read)
        self.prepare()
        return self.start.load(self.config, may_defer=True)

    def finish_set_up(self, trainer: "Trainer") -> None:
        """The steps of `set_up` that need the Trainer."""
        self.start.load_shares(trainer.model, trainer)
        parts = self.record_parts(trainer)
        if EVAL_DATA in parts and self.generation:
            parts[EVAL_DATA] = parts[EVAL_DATA].updated(RecordPart(self.generation.identity()))
        attach_record(trainer, self.start, parts)

    def run(self, trainer: "Trainer") -> dict[str, Any]:
        """Train, save and evaluate as the arguments ask, and return the metrics."""
        from paddletrainer.recipes.training import run_trainer

        return run_trainer(trainer, self.test_dataset(trainer) if self.args.do_predict else None, self.output)

    def check_best_model_metric(self) -> None:
        """Refuse a metric that would end the run at its first evaluation."""
        metric, generated = self.args.metric_for_best_model, self.generation.metric_names if self.generation else ()
        if metric is None or generated is None:
            return
        if metric.removeprefix("eval_") in (*self.metrics, *generated, *SPEED_METRICS):
            return
        offered = ", ".join((*self.metrics, *generated))
        if self._offers(GenerationArguments) and not self.generation:
            offered += ", or set eval_with_do_generation for exact_match, ROUGE and BLEU"
        problem = f"metric_for_best_model is {metric!r}, which no evaluation of {self.name} gives."
        if self.args.do_train and self.args.do_eval:
            raise UserError(f"{problem} Use one of: {offered}.")
        warn_once(f"{problem} Use one of: {offered}. This run does not evaluate while it trains, so it goes on.")
