"""The Trainer: what users call, and the methods that they override. The loops are in `training/`."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from time import time
from typing import Any

import paddle
from paddle.nn import Layer

from paddletrainer.arguments import TrainingArguments
from paddletrainer.backend import devices
from paddletrainer.backend.nested import map_leaves, to_device, to_tensors
from paddletrainer.callbacks.defaults import DEFAULT_CALLBACKS, DEFAULT_PROGRESS_CALLBACK, starting_callbacks
from paddletrainer.callbacks.handler import CallbackHandler
from paddletrainer.callbacks.scores import find_score, track_best
from paddletrainer.checkpoint import Checkpoints
from paddletrainer.checkpoint.changes import describe_foreign_adapter, describe_run
from paddletrainer.checkpoint.record import RunRecord
from paddletrainer.checkpoint.restarting import resume_own_run
from paddletrainer.data.loading.collating import default_collator, without_unused_columns
from paddletrainer.data.loading.feed import Feed, named_as_by_reader
from paddletrainer.data.loading.loaders import IndexedLoader, StreamLoader, has_length, is_stream
from paddletrainer.data.loading.order import Batching, GlobalBatchSampler
from paddletrainer.data.loading.update_batches import UpdateBatcher
from paddletrainer.distributed import rng
from paddletrainer.engine import Engine, TrainerScope
from paddletrainer.engine.optimizers import as_list, rate_of, schedule_of
from paddletrainer.errors import UserError
from paddletrainer.monitoring import results
from paddletrainer.monitoring.memory import MemoryTracker
from paddletrainer.monitoring.messages import begin_run, close_bars, logger, notice
from paddletrainer.optimization import defaults
from paddletrainer.state import (
    TRAINER_STATE_NAME,
    EvalLoopOutput,
    PredictionOutput,
    Progress,
    TrainerControl,
    TrainerState,
    TrainOutput,
)
from paddletrainer.training import evaluation, gradient_sampler, model_calls, objective, protocols
from paddletrainer.training.interface import Internals
from paddletrainer.training.loop import TrainingLoop
from paddletrainer.training.overrides import overridden_methods, takes, warn_of_uncalled_hooks
from paddletrainer.training.parameters import check_parameters
from paddletrainer.training.resuming import Resumer, load_best_model

__all__ = ["DEFAULT_CALLBACKS", "DEFAULT_PROGRESS_CALLBACK", "TRAINER_STATE_NAME", "Trainer", "has_length", "logger"]


class Trainer:
    """Trains and evaluates any `paddle.nn.Layer`, with the interface of PaddleNLP's Trainer.

    A batch is a dict, and the model is called as `model(**batch)`. It returns its loss first, or else `criterion`
    makes the loss of its outputs and the labels. Each half of `optimizers` is one object, a list, or None.
    """

    def __init__(
        self,
        model: Layer = None,
        criterion: Any = None,
        args: TrainingArguments | None = None,
        data_collator: Callable[[Any], Any] | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        tokenizer: Any = None,
        compute_metrics: Callable[..., Mapping[str, Any]] | None = None,
        callbacks: Iterable[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        preprocess_logits_for_metrics: Callable[[Any, Any], Any] | None = None,
        processing_class: Any = None,
        resume_from_custom_func: None = None,
    ) -> None:
        check_parameters(model, criterion, args, resume_from_custom_func)
        self.args = args = TrainingArguments(output_dir="tmp_trainer") if args is None else args
        begin_run(has_trainer=True)
        self._memory_tracker = MemoryTracker(args.skip_memory_metrics)
        self._memory_tracker.start("init")
        self._trainer_scope = TrainerScope(args)
        with self._trainer_scope:
            rng.set_seed(args.seed)
        warn_of_uncalled_hooks(self, Trainer)

        self.criterion, self.tokenizer, self.processing_class = criterion, tokenizer, processing_class
        self.data_collator = default_collator(tokenizer) if data_collator is None else data_collator
        self.train_dataset, self.eval_dataset = train_dataset, eval_dataset
        self.compute_metrics, self.preprocess_logits_for_metrics = compute_metrics, preprocess_logits_for_metrics
        self.optimizer, self.lr_scheduler = optimizers
        self.optimizer_grouped_parameters: Any = None
        self.label_names = args.label_names or objective.default_label_names(model)
        self.sharding = next(iter(args.sharding), None)
        self.state, self.control = self._with_rank_flags(TrainerState()), TrainerControl()
        self.is_in_train = False
        self._past: Any = None
        self._loop: TrainingLoop | None = None
        self._default_optimizer: Any = None
        self._default_schedule: Any = None
        self._recipe_record = RunRecord()
        self._first_step = 0  # The step at which the latest run started or resumed.
        self._has_finished = False  # Whether that run ended without an error or a signal.
        args.run_record = None  # Arguments that were read from a file hold the record of another run.

        self.timers = self._trainer_scope.timer_switch.timers
        self._take_model(model)
        self._checkpoints = Checkpoints(args)

        listed, self._internal_callbacks = starting_callbacks(args, callbacks or ())
        self.callback_handler = CallbackHandler(listed, model, tokenizer, *optimizers)
        self.callback_handler.engine, self.callback_handler.grad_sampler = self.engine, self.sample_gradients
        self._fire("on_init_end")
        self._memory_tracker.stop_and_update_metrics(stage="init")

    @property
    def loop_internals(self) -> Internals:
        """What `training/` and the recipes use beyond the public members. It is not for users.

        It is built at each use, so that it also finds an override that was assigned to the instance later.
        """
        return Internals(
            scope=self._trainer_scope,
            checkpoints=self._checkpoints,
            first_step=self._first_step,
            has_finished=self._has_finished,
            fire=self._fire,
            overridden=self._overridden,
            swap_past=self._swap_past,
            describe_run=self._describe_run,
            update_batcher=self._update_batcher,
            get_learning_rate=self._get_learning_rate,
            get_train_sampler=self._get_train_sampler,
            load_from_checkpoint=self._load_from_checkpoint,
            maybe_log_save_evaluate=self._maybe_log_save_evaluate,
            nested_gather=self._nested_gather,
            prepare_inputs=self._prepare_inputs,
            wrap_model=self._wrap_model,
        )

    @property
    def model(self) -> Layer:
        """The model. One that is assigned during `train` is only evaluated, in place of the trained one."""
        return self._assigned_model

    @model.setter
    def model(self, model: Layer) -> None:
        self._assigned_model = model
        if hasattr(self, "callback_handler") and not self.is_in_train and model is not self.engine.model:
            self._take_model(model)
            self.callback_handler.model, self.callback_handler.engine = model, self.engine
            if self.optimizer is self._default_optimizer:
                self.optimizer = None

    def _take_model(self, model: Layer) -> None:
        self._assigned_model = self.model_wrapped = model
        if self.args.recompute:
            for layer in model.sublayers(include_self=True):
                if protocols.offers(layer, protocols.SupportsRecompute):
                    layer.enable_recompute = True
        with self._trainer_scope:
            self.engine = Engine(model, self.args, self._overridden())
        self.scaler, self.amp_dtype = self.engine.precision.scaler, self.engine.precision.amp_dtype
        self.do_grad_scaling = self.scaler is not None
        self.enable_autocast_context_manager = self.amp_dtype is not None

    # Training

    def train(
        self, resume_from_checkpoint: str | os.PathLike[str] | bool | None = None, ignore_keys_for_eval: Any = None
    ) -> TrainOutput:
        """Train from the start, from a checkpoint's folder, or with True from the newest in `output_dir`."""
        self._memory_tracker.start("train")
        with self._trainer_scope, self._checkpoints.training(), self._marked_as_training(), ExitStack() as until_end:
            checkpoint = self._checkpoints.find(resume_own_run(self.args) or resume_from_checkpoint)
            self._before_training(checkpoint)
            resumer = Resumer(self, checkpoint)
            loop = self._build_loop(resumer, ignore_keys_for_eval)
            rng_state = resumer.load_training_state(loop)
            until_end.enter_context(resumer.take_over_output_dir(loop))
            self.model_wrapped.train()
            loop.run(rng_state)
            self._has_finished = not self.state.preempted
            if self.args.load_best_model_at_end and self._has_finished:
                load_best_model(self)
            metrics = loop.log.summary()
            self._memory_tracker.stop_and_update_metrics(metrics, "train")
            self.log(metrics)
            self._fire("on_train_end", metrics_dumper=None)
        return TrainOutput(self.state.global_step, metrics["train_loss"], metrics)

    def training_step(
        self, model: Layer, inputs: Any, step_control: int = 0, *, num_items_in_batch: None = None
    ) -> paddle.Tensor:
        """Run one micro-batch forward and backward. The engine gives it its true weight, in an override too."""
        if not model.training:
            model.train()
        inputs = self._prepare_inputs(inputs)
        with self.autocast_smart_context_manager():
            loss = self.compute_loss(model, inputs)
        if self.args.gradient_accumulation_steps > 1:
            loss = loss / self.args.gradient_accumulation_steps
        self.engine.backward(loss)
        return loss.detach()

    def compute_loss(
        self, model: Layer, inputs: Any, return_outputs: bool = False, num_items_in_batch: None = None
    ) -> Any:
        """Return the mean loss of a batch, or `(loss, outputs)`.

        The engine weighs the batches, so `num_items_in_batch` is only there for overrides written for transformers.
        """
        outputs, labels = model_calls.call_model(self, model, inputs)
        if self.criterion is not None:
            if protocols.offers(self.model, protocols.SupportsCriterionInputs):
                outputs, labels = self.model.criterion_inputs(outputs, labels)
            outputs = (objective.loss_of(self.criterion(outputs, labels)), outputs)
        if self.args.past_index >= 0:
            self._past = outputs[self.args.past_index]
        loss = objective.loss_of(outputs)
        return (loss, outputs) if return_outputs else loss

    def sample_gradients(self, n: int) -> Iterator[dict[str, paddle.Tensor]]:
        """Yield `n` unscaled gradients by parameter name, each of one training batch on every data rank.

        The run is bitwise the same with or without it. Every rank must take the same number of gradients.
        """
        yield from gradient_sampler.sample_gradients(self, self._loop if self.is_in_train else None, n)

    def _before_training(self, checkpoint: Path | None) -> None:
        """Let a recipe's subclass prepare what depends on the checkpoint that the run resumes from."""

    def _build_loop(self, resumer: Resumer, ignore_keys_for_eval: Any) -> TrainingLoop:
        evaluation.check_has_data(self)
        self.engine.check_trainable()
        self._own_handler().train_dataloader = loader = self.get_train_dataloader()
        feed = Feed(loader, self.args)
        progress = resumer.load_weights_and_progress(feed)
        self.state, self.control = self._with_rank_flags(progress.state), TrainerControl()
        self._loop = loop = TrainingLoop(self, feed, progress, ignore_keys_for_eval)
        self._first_step, self._has_finished, self._total_loss_scalar = self.state.global_step, False, 0.0
        self._start_log_interval(loop)
        self.args.eval_steps = loop.plan.eval_steps()
        self._set_up_optimizer(loop.plan.max_steps)
        self.model_wrapped = self._wrap_model(self.model)
        return loop

    def _start_log_interval(self, loop: TrainingLoop) -> None:
        """Reset the values from which an override of `_maybe_log_save_evaluate` writes its own logs."""
        loop.loss_sum.reset()
        self._globalstep_last_logged, self._globalstep_last_start_time = self.state.global_step, time()

    def _describe_run(self, recipe_record: RunRecord | None = None) -> RunRecord:
        """Make the run's record, and put it into the arguments. What a recipe adds is kept for later calls."""
        self._recipe_record = self._recipe_record if recipe_record is None else recipe_record
        record = describe_run(self.args, self.model, self.train_dataset, self.eval_dataset)
        record = record.updated(describe_foreign_adapter(self.engine)).updated(self._recipe_record)
        # Only the first rank is sure to hold the data sets.
        self.args.run_record = self.engine.topology.world.broadcast_object(record.to_dict())
        return RunRecord.from_dict(self.args.run_record or {})

    def _maybe_log_save_evaluate(
        self, tr_loss: Any, model: Layer, epoch: int, ignore_keys_for_eval: Any, **kwargs: Any
    ) -> None:
        """Do what `self.control` asks for. Logs still see the update's gradients; evaluations and saves do not."""
        assert self._loop is not None
        if self.control.should_log and (logs := self._loop.log.close_interval()):
            self._start_log_interval(self._loop)
            taken = {name: value for name, value in kwargs.items() if takes(self.log, name)}
            self.log(logs | self.callback_handler.training_logs(self.engine), **taken)
        if self.control.should_evaluate or self.control.should_save:
            self.engine.clear()
        metrics = None
        if self.control.should_evaluate:
            datasets = named_as_by_reader(self.eval_dataset, self.args)
            metrics = evaluation.evaluate_each(self, datasets, ignore_keys_for_eval, "eval")
            if (score := find_score(self.args, metrics)) is not None:
                self.engine.optimizers.report_score(score)
            # A new best score is saved even between the regular saves, so that it always has its checkpoint.
            self.control.should_save |= track_best(self.args, self.state, metrics)
        if self.control.should_save:
            self._save_checkpoint(model, metrics=metrics)
            self._fire("on_save")

    def _enable_delay_scale_loss(self) -> bool:
        """Tell overrides of `training_step` that they must divide by the accumulation count themselves."""
        return False

    @contextmanager
    def _marked_as_training(self) -> Iterator[None]:
        self.is_in_train = True
        try:
            yield
        except BaseException:
            close_bars()
            raise
        finally:
            self.is_in_train = False

    # Optimizer and schedule

    def create_optimizer_and_scheduler(self, num_training_steps: int) -> None:
        self.create_scheduler(num_training_steps=num_training_steps)
        self.create_optimizer(self.lr_scheduler)

    def create_scheduler(self, num_training_steps: int) -> Any:
        """Set `self.lr_scheduler` if it is None: to the schedule of a ready optimizer, or else to the arguments'."""
        if self.lr_scheduler is None:
            self.lr_scheduler = schedule_of(self.optimizer)
        if self.lr_scheduler is None:
            self.lr_scheduler = self._default_schedule = defaults.build_schedule(self.args, num_training_steps)
        return self.lr_scheduler

    def create_optimizer(self, lr_scheduler: Any = None) -> Any:
        """Set `self.optimizer` if it is None."""
        if self.optimizer is None:
            kind, keywords = self.get_optimizer_cls_and_kwargs(self.args)
            schedule = self.lr_scheduler if lr_scheduler is None else lr_scheduler
            self.optimizer = self._default_optimizer = defaults.build_optimizer(
                kind, keywords, self.args, self.model, self.optimizer_grouped_parameters, schedule
            )
        return self.optimizer

    @staticmethod
    def get_optimizer_cls_and_kwargs(args: TrainingArguments) -> tuple[type, dict[str, Any]]:
        return defaults.optimizer_class(args)

    def set_optimizer_grouped_parameters(self, optimizer_grouped_parameters: Any = None) -> None:
        """Choose the parameters, or Paddle's parameter groups, for the optimizer that is still to be made."""
        self.optimizer_grouped_parameters = optimizer_grouped_parameters

    def _get_learning_rate(self) -> float:
        return rate_of(as_list(self.optimizer)[0])

    def _set_up_optimizer(self, total: int) -> None:
        earlier = self._default_schedule
        if self.optimizer is not None and self.optimizer is not self._default_optimizer:
            defaults.explain_own_optimizer(self.optimizer, self.lr_scheduler, earlier)
        if earlier is not None and self.lr_scheduler is earlier and earlier.last_epoch:  # An earlier run used it.
            self.lr_scheduler = self._default_schedule = defaults.build_schedule(self.args, total)
        self.create_optimizer_and_scheduler(num_training_steps=total)
        if self.lr_scheduler is self._default_schedule:
            defaults.attach_schedule(self.lr_scheduler, self.optimizer, earlier, self._default_optimizer)
        self.callback_handler.optimizer, self.callback_handler.lr_scheduler = self.optimizer, self.lr_scheduler
        self.engine.prepare(self.optimizer, self.lr_scheduler, self.criterion, self.callback_handler.callbacks)

    def _wrap_model(self, model: Layer, training: bool = True) -> Layer:
        """Return the model as the layout runs it."""
        return self.engine.wrapped if model is self.engine.model else model

    # Evaluation

    def evaluate(self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval") -> Any:
        """Log and return the metrics of a data set, or of each in a dict of them."""
        dataset = named_as_by_reader(self.eval_dataset if eval_dataset is None else eval_dataset, self.args)
        if isinstance(dataset, dict):
            return evaluation.evaluate_each(self, dataset, ignore_keys, metric_key_prefix)
        self._memory_tracker.start("eval")
        loss_only = True if self.compute_metrics is None else None
        loader = self.get_eval_dataloader(eval_dataset)
        metrics = evaluation.timed_pass(self, loader, "Evaluation", loss_only, ignore_keys, metric_key_prefix).metrics
        self._memory_tracker.stop_and_update_metrics(metrics, "eval")
        self.log(metrics)
        self._fire("on_evaluate", metrics=metrics)
        return metrics

    def predict(self, test_dataset: Any, ignore_keys: Any = None, metric_key_prefix: str = "test") -> PredictionOutput:
        """Return the model's outputs for every row, in order, and any labels and metrics.

        Under `prediction_loss_only`, no outputs are kept, and the loss is the only metric.
        """
        self._memory_tracker.start("test")
        loader = self.get_test_dataloader(test_dataset)
        if loss_only := self.args.prediction_loss_only:
            notice("predict returns no predictions and computes no metrics, because prediction_loss_only is set.")
        output = evaluation.timed_pass(self, loader, "Prediction", loss_only, ignore_keys, metric_key_prefix)
        self._memory_tracker.stop_and_update_metrics(output.metrics, "test")
        return PredictionOutput(output.predictions, output.label_ids, output.metrics)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: Any = None,
        metric_key_prefix: str = "eval",
        max_eval_iters: int = -1,
    ) -> EvalLoopOutput:
        """Run `prediction_step` over a loader, or over `max_eval_iters` batches of its live iterator."""
        loss_only = self.args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only
        self.callback_handler.eval_dataloader = dataloader
        loop = evaluation.EvaluationLoop(self, loss_only, ignore_keys, keeps_outputs=description == "Prediction")
        with self._trainer_scope:
            collected = loop.run(dataloader, max_eval_iters)
        if not collected.rows:
            raise UserError(f"The data set for {description.lower()} is empty.")
        return collected.finish(metric_key_prefix)

    def prediction_step(
        self, model: Layer, inputs: Any, prediction_loss_only: bool, ignore_keys: Any = None, step: int = -1
    ) -> tuple[Any, Any, Any]:
        """The loss, the logits and the labels of a batch. Each may be None."""
        inputs = self._prepare_inputs(inputs)
        labels = objective.find_labels(inputs, self.label_names)
        with paddle.no_grad(), self.autocast_smart_context_manager():
            if labels is None and isinstance(inputs, Mapping):
                outputs = model(**inputs)
                loss = objective.loss_without_labels(outputs)
            elif takes(self.compute_loss, "return_outputs"):
                loss, outputs = self.compute_loss(model, inputs, return_outputs=True)
            else:
                loss = outputs = self.compute_loss(model, inputs)
        mean = loss.mean() if loss is not None and loss.ndim else loss
        if prediction_loss_only:
            return mean, None, None
        config = getattr(self.model, "config", None)
        if ignore_keys is None and protocols.offers(config, protocols.SupportsIgnoredOutputs):
            ignore_keys = config.keys_to_ignore_at_inference
        return mean, objective.logits_of(outputs, ignore_keys or (), loss), labels

    def _nested_gather(self, tensors: Any) -> Any:
        return evaluation.gather_rows(tensors, self.engine.topology.dataset_ranks)

    def _pad_across_processes(self, tensor: Any, pad_index: int = -100) -> Any:
        return evaluation.pad_across(tensor, self.engine.topology.dataset_ranks, pad_index)

    # Data

    def get_train_dataloader(self) -> Any:
        return self._build_loader(self.train_dataset, "train_dataset", self._get_train_sampler, training=True)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        return self._build_loader(dataset, "eval_dataset", lambda: self._get_eval_sampler(dataset), training=False)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return self._build_loader(
            test_dataset, "test_dataset", lambda: self._get_eval_sampler(test_dataset), training=False
        )

    def _get_train_sampler(self) -> Any:
        """Return this data rank's batches of row numbers, or None for a stream."""
        if self._is_iterable_dataset(self.train_dataset):
            return None
        seed = self.args.seed if self.args.dataloader_shuffle else None
        rows_per_epoch = getattr(self.train_dataset, "rows_per_epoch", None)  # A mixture by weight has it.
        return GlobalBatchSampler(len(self.train_dataset), Batching.of(self.args, training=True), seed, rows_per_epoch)

    def _get_eval_sampler(self, eval_dataset: Any) -> Any:
        if self._is_iterable_dataset(eval_dataset):
            return None
        return GlobalBatchSampler(len(eval_dataset), Batching.of(self.args, training=False))

    def num_examples(self, dataloader: Any) -> int:
        dataset = getattr(dataloader, "dataset", None)
        return len(dataset) if has_length(dataset) else len(dataloader) * self.args.per_device_train_batch_size  # type: ignore[arg-type]

    def _is_iterable_dataset(self, dataset: Any) -> bool:
        return is_stream(dataset)

    def _remove_unused_columns(self, dataset: Any, description: str | None = None) -> Any:
        if not self.args.remove_unused_columns:
            return dataset
        return without_unused_columns(dataset, self.model, self.label_names)

    def _prepare_inputs(self, inputs: Any) -> Any:
        """Return the batch as the model takes it."""
        inputs = self._prepare_input(inputs)
        if self._past is not None:
            inputs["mems"] = map_leaves(lambda tensor: tensor.detach(), self._past)
        return inputs

    def _prepare_input(self, data: Any) -> Any:
        data = to_tensors(data)
        if not devices.has_own_memory(self.args.device):
            return data
        if protocols.offers(self.model, protocols.SupportsHostInputs) and self.model.takes_host_inputs:
            return data
        return to_device(data)

    def _swap_past(self, past: Any) -> Any:
        """Replace the `past_index` output that the next batch is given, and return the earlier one."""
        earlier, self._past = self._past, past
        return earlier

    def autocast_smart_context_manager(self) -> AbstractContextManager[Any]:
        return self.engine.precision.autocast() if self.enable_autocast_context_manager else nullcontext()

    def disable_autocast_context_manager(self) -> AbstractContextManager[Any]:
        return paddle.amp.auto_cast(enable=False)

    def _build_loader(self, dataset: Any, name: str, make_sampler: Callable[[], Any], training: bool) -> Any:
        args = self.args
        if not args.should_load_dataset:
            return None
        if dataset is None:
            raise UserError(f"There is no {name}. Give the Trainer one.")
        dataset = self._remove_unused_columns(dataset, description=name)
        if self._is_iterable_dataset(dataset):
            return StreamLoader.for_run(dataset, self._collator_in_use(), args, training)
        return IndexedLoader(dataset, make_sampler(), self._collator_in_use(), args.dataloader_num_workers, args.seed)

    def _collator_in_use(self) -> Callable[[Any], Any]:
        return self.data_collator

    def _update_batcher(self) -> UpdateBatcher:
        """Return what groups and weights the micro-batches of each update. A recipe's subclass may override it."""
        count = model_calls.item_counter(self, self.args.loss_weighting)
        return UpdateBatcher(self.engine.topology.dataset_ranks, count, self.engine.micro_batch_count)

    # Saving

    def save_model(
        self,
        output_dir: str | os.PathLike[str] | None = None,
        merge_tensor_parallel: bool = False,
        last_fc_to_hf: bool = False,
    ) -> None:
        """Write the whole model, whatever the flags say, the tokenizer and the arguments. Every rank must call it."""
        folder = os.fspath(output_dir or self.args.output_dir)
        with self._trainer_scope:
            self._save(output_dir=folder, merge_tensor_parallel=merge_tensor_parallel)

    def _save(
        self,
        output_dir: str | None = None,
        state_dict: Any = None,
        merge_tensor_parallel: bool = False,
        last_fc_to_hf: bool = False,
    ) -> None:
        second = None if self.processing_class is self.tokenizer else self.processing_class
        processors = [self.tokenizer, second] if self.args.save_tokenizer else []
        self._checkpoints.save_model(Path(output_dir or self.args.output_dir), self.engine, processors, state_dict)

    def _save_checkpoint(self, model: Layer, metrics: Any = None) -> None:
        if metrics:  # An override of `_maybe_log_save_evaluate` leaves this to the save.
            track_best(self.args, self.state, metrics)
        progress = self._loop.progress_to_save() if self._loop else Progress(self.state)
        callbacks = [*self.callback_handler.all_callbacks, *(self._loop.stateful if self._loop else [])]
        with self._checkpoints.saving(self.engine, progress, callbacks) as folder:
            self.save_model(str(folder))

    def _load_from_checkpoint(self, resume_from_checkpoint: Any = None) -> None:
        """Load the weights, and nothing else."""
        if checkpoint := self._checkpoints.find(resume_from_checkpoint, weights_only=True):
            self._checkpoints.load_weights(checkpoint, self.engine)

    def save_state(self) -> None:
        if self.is_world_process_zero():
            with results.warning_if_unwritten(Path(self.args.output_dir, TRAINER_STATE_NAME)) as path:
                self.state.save_to_json(path)

    def save_metrics(self, split: str, metrics: Mapping[str, Any], combined: bool = True) -> None:
        if self.is_world_process_zero():
            results.write_results(Path(self.args.output_dir), split, metrics, combined)

    # Logs and callbacks

    def log(self, logs: dict[str, Any], start_time: float | None = None, **kwargs: Any) -> None:
        """Add the progress to `logs`, keep them in `state.log_history`, and pass them to the callbacks.

        `start_time` is only there for overrides written for transformers.
        """
        if self.state.epoch is not None:
            logs.update(epoch=self.state.epoch, progress_or_epoch=round(self.state.epoch, 4))
        self.state.log_history.append({"global_step": self.state.global_step, **logs})
        extras = {"timer": self.timers, "paddle_pipeline_timers": None, "metrics_dumper": None}
        self._fire("on_log", logs=logs, **(extras | kwargs))

    def log_metrics(self, split: str, metrics: Mapping[str, Any]) -> None:
        notice(results.metrics_table(split, self.metrics_format(metrics)))

    def metrics_format(self, metrics: Mapping[str, Any]) -> dict[str, Any]:
        return results.format_metrics(metrics)

    def print_config(self, args: Any = None, key: str = "") -> None:
        self.args.print_config(args, key)

    def add_callback(self, callback: Any) -> None:
        self.callback_handler.add_callback(callback)

    def pop_callback(self, callback: Any) -> Any:
        return self.callback_handler.pop_callback(callback)

    def remove_callback(self, callback: Any) -> None:
        self.callback_handler.remove_callback(callback)

    def is_world_process_zero(self) -> bool:
        return self.args.process_index == 0

    def is_local_process_zero(self) -> bool:
        return self.args.local_process_index == 0

    def _fire(self, event: str, **keywords: Any) -> None:
        """Pass an event to the callbacks."""
        self.control = getattr(self._own_handler(), event)(self.args, self.state, self.control, **keywords)

    def _own_handler(self) -> CallbackHandler:
        """Return the handler with this Trainer's scope and bookkeeping, as a script may have assigned another."""
        self.callback_handler.scope, self.callback_handler.internal = self._trainer_scope, self._internal_callbacks
        return self.callback_handler

    def _overridden(self) -> frozenset[str]:
        return overridden_methods(self, Trainer)

    def _with_rank_flags(self, state: TrainerState) -> TrainerState:
        state.is_world_process_zero = self.is_world_process_zero()
        state.is_local_process_zero = self.is_local_process_zero()
        return state


def __getattr__(name: str) -> Any:
    """Scripts import constants and helpers from this module too, and the package has them all."""
    if name.startswith("__"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(sys.modules["paddletrainer"], name)
