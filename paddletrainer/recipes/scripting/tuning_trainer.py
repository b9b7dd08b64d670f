"""The base of the recipes' Trainers, such as `SFTTrainer`, which the commands and the users' scripts both run."""

import os
import signal
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import paddle

from paddletrainer.data.tuning.rows import MappedRows, pad_rows
from paddletrainer.errors import UserError
from paddletrainer.monitoring.messages import warn_once
from paddletrainer.recipes.scripting.flat_config import FlatConfig, as_config
from paddletrainer.recipes.scripting.given_collator import CheckedCollator
from paddletrainer.recipes.scripting.given_run import build_recipe, either, load_for_script, refuse_keywords
from paddletrainer.recipes.scripting.script_folder import noting_the_end, overwriting_decided, resume_point
from paddletrainer.recipes.tuning import TuningRecipe
from paddletrainer.state import EvalLoopOutput, PredictionOutput, TrainOutput
from paddletrainer.trainer import Trainer


class TuningTrainer(Trainer):
    """A Trainer that takes raw rows, and lets its recipe check and tokenize them and load the model.

    A command has set up its recipe and loaded the model, and passes the recipe as `args`. For a script, the Trainer
    takes the same steps itself, with a recipe that it makes of the parameters.
    """

    recipe_class: ClassVar[type[TuningRecipe]]
    config_class: ClassVar[type[FlatConfig]]
    _collate = staticmethod(pad_rows)
    _tokenized_class: ClassVar[type] = MappedRows

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        data_collator: Callable[[Any], Any] | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        *,
        tokenizer: Any = None,
        compute_metrics: Callable[..., Mapping[str, Any]] | None = None,
        callbacks: Iterable[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        preprocess_logits_for_metrics: Callable[[Any, Any], Any] | None = None,
        peft_config: Any = None,
        lora_config: Any = None,
        **unknown: Any,
    ) -> None:
        refuse_keywords(type(self).__name__, unknown, self.config_class)
        named_sets = eval_dataset if _is_dict_of_sets(eval_dataset) else {}
        self._is_scripted = not isinstance(args, TuningRecipe)
        if self._is_scripted:
            config = as_config(self.config_class, args)
            tokenizer = either(processing_class=processing_class, tokenizer=tokenizer)
            adapter = either(peft_config=peft_config, lora_config=lora_config)
            rows = {"train": train_dataset, "dev": next(iter(named_sets.values()), eval_dataset)}
            recipe = build_recipe(self.recipe_class, config, model, tokenizer, adapter, rows)
            recipe.compute_metrics = compute_metrics
            is_subclassed = "recipe_class" not in vars(type(self))
            may_add_metrics = any((compute_metrics, callbacks, named_sets, is_subclassed))
            model = load_for_script(recipe, may_add_metrics)
        else:
            recipe = args
        self.recipe: Any = recipe
        train, dev = self._data_sets(named_sets)
        super().__init__(
            model,
            self._criterion(),
            recipe.args,
            data_collator or self._collate,
            train,
            dev,
            recipe.tokenizer,
            compute_metrics,
            callbacks,
            optimizers,
            preprocess_logits_for_metrics,
            processing_class=recipe.tokenizer,
        )
        if self._is_scripted:
            with overwriting_decided(self.args):
                recipe.finish_set_up(self)

    @property
    def processing_class(self) -> Any:
        """Another name of `tokenizer`, as in TRL."""
        return self.tokenizer

    @processing_class.setter
    def processing_class(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    @property
    def compute_metrics(self) -> Any:
        """The function that scores logits. Under `eval_with_do_generation` there is none: yours scores the answers."""
        return self._logit_metrics

    @compute_metrics.setter
    def compute_metrics(self, function: Any) -> None:
        self._logit_metrics = None if self.recipe.generation else function
        if self.recipe.generation:
            self.recipe.generation.compute_metrics = function

    def _collator_in_use(self) -> Callable[[Any], Any]:
        return self._collate if self.data_collator is self._collate else CheckedCollator(self.data_collator)

    def train(
        self, resume_from_checkpoint: str | os.PathLike[str] | bool | None = None, ignore_keys_for_eval: Any = None
    ) -> TrainOutput:
        """Go on from the checkpoints in `output_dir`, unless this process has finished their run, or else begin one.

        A folder or True resumes that checkpoint or the newest, and False begins a new run in any case.
        """
        if not self._is_scripted:
            return super().train(resume_from_checkpoint, ignore_keys_for_eval)
        if self.train_dataset is not None and not self._is_tokenized(self.train_dataset):
            raise UserError(f"train_dataset was replaced by raw rows. Pass them to a new {type(self).__name__}.")
        self.args.do_train = True  # A Trainer without training data may have been built on the same config since.
        try:
            with overwriting_decided(self.args, resume_from_checkpoint), noting_the_end(self.args):
                if resume_from_checkpoint is None:
                    resume_from_checkpoint = resume_point(self.args)
                trained = super().train(resume_from_checkpoint, ignore_keys_for_eval)
        except SystemExit as stop:
            if stop.code == 128 + signal.SIGINT:  # A notebook's stop button ends the cell, and not the process.
                raise KeyboardInterrupt from None
            raise
        if trained.global_step == self.loop_internals.first_step > 0:
            warn_once(
                f"The run in {self.args.output_dir} had finished already, so nothing was trained, and the model has "
                "that run's weights. To train anew, set overwrite_output_dir or name another output_dir."
            )
        return trained

    def evaluate(self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval") -> Any:
        """Log and return the metrics of `eval_dataset`, which may be raw rows, a path, or a dict of these."""
        if eval_dataset is None and self.eval_dataset is not None and not _is_dict_of_sets(self.eval_dataset):
            self.eval_dataset = self._for_evaluation(self.eval_dataset, "eval_dataset")
        elif eval_dataset is not None and not _is_dict_of_sets(eval_dataset):
            eval_dataset = self._for_evaluation(eval_dataset, "eval_dataset")
        return super().evaluate(eval_dataset, ignore_keys, metric_key_prefix)

    def predict(self, test_dataset: Any, ignore_keys: Any = None, metric_key_prefix: str = "test") -> PredictionOutput:
        """Return the outputs, labels and metrics of rows that have answers. Raw rows are not packed."""
        return super().predict(
            self._for_evaluation(test_dataset, "test_dataset", packs=False), ignore_keys, metric_key_prefix
        )

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: Any = None,
        metric_key_prefix: str = "eval",
        max_eval_iters: int = -1,
    ) -> EvalLoopOutput:
        output = super().evaluation_loop(
            dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix, max_eval_iters
        )
        if self.recipe.generation and description == "Evaluation":
            scores = self.recipe.generation.evaluate(self, dataloader, metric_key_prefix, max_eval_iters)
            for name in sorted(scores.keys() & output.metrics.keys()):
                warn_once(f"Your metric replaces the recipe's own {name}. To log both, give yours another name.")
            output.metrics.update(scores)
        return output

    # What a recipe's Trainer may override

    def _criterion(self) -> Any:
        return None

    def _dataset(self, rows: MappedRows) -> Any:
        """Return the data set, a `_tokenized_class`, that the Trainer reads for these rows."""
        return rows

    def _for_evaluation(self, rows: Any, name: str, packs: bool = True) -> Any:
        """Return the data set for an evaluation that is about to begin."""
        return self._tokenized(rows, name, packs)

    def _data_sets(self, named_sets: Mapping[str, Any]) -> tuple[Any, Any]:
        """Return the data sets for training and evaluation. The recipe's dev split is the first of `named_sets`."""
        train, dev = (self._dataset(rows) if rows else None for rows in map(self.recipe.splits.get, ("train", "dev")))
        if named_sets:
            first, *others = named_sets
            dev = {first: dev} | {name: self._tokenized(named_sets[name], f"eval_dataset[{name!r}]") for name in others}
        return train, dev

    def _tokenized(self, rows: Any, name: str, packs: bool = True) -> Any:
        return rows if self._is_tokenized(rows) else self._dataset(self.recipe.tokenize_rows(rows, name, packs))

    def _is_tokenized(self, rows: Any) -> bool:
        if isinstance(rows, paddle.io.Subset):
            return self._is_tokenized(rows.dataset)
        return isinstance(rows, self._tokenized_class)


def _is_dict_of_sets(dataset: Any) -> bool:
    return isinstance(dataset, dict) and bool(dataset)
