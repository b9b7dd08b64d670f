"""The last step of every recipe: training, saving the final model, and evaluating it."""

import math
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from paddletrainer.callbacks.muting import trackers_muted
from paddletrainer.errors import UserError
from paddletrainer.io.json_file import read_json
from paddletrainer.monitoring.messages import notice, warn_once
from paddletrainer.recipes.arguments import RecipeArguments
from paddletrainer.recipes.final_model import finished_run
from paddletrainer.recipes.output import RunFolder
from paddletrainer.state import TRAINER_STATE_NAME, TrainerState
from paddletrainer.trainer import Trainer
from paddletrainer.training.stopping import stops_safely

_LARGEST_EXPONENT = math.log(sys.float_info.max)
_JSON_FILES = ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json")


def add_perplexities(logs: dict[str, Any], model: Any) -> None:
    """Add the perplexity beside each loss: `ppl`, `eval_ppl` and `test_ppl`. It has no balance loss in it."""
    for prefix in ("", "eval_", "test_"):
        if f"{prefix}loss" in logs:
            loss = logs[f"{prefix}loss"]
            if not prefix and "balance_loss" in logs:  # Only training adds it.
                loss -= model.balance_loss_coef * logs["balance_loss"]
            logs[f"{prefix}ppl"] = math.exp(min(loss, _LARGEST_EXPONENT))


class LanguageModelTrainer(Trainer):
    """Logs the perplexity beside each loss."""

    def log(self, logs: dict[str, Any], start_time: float | None = None, **kwargs: Any) -> None:
        add_perplexities(logs, self.model)
        super().log(logs, **kwargs)


@stops_safely
def run_trainer(trainer: Trainer, test_dataset: Any = None, output: RunFolder | None = None) -> dict[str, Any]:
    """Train, save and evaluate as the arguments ask. Return the metrics, and write them to `output_dir`.

    After pre-emption `train` ends the process once it has saved a checkpoint, so no final model is written.
    """
    output = output or RunFolder(cast(RecipeArguments, trainer.args))
    args = output.args
    metrics: dict[str, Any] = {}
    if run := output.unevaluated_run:
        notice(f"The run in {args.output_dir} has finished training, so only its final evaluation is made.")
        trainer.loop_internals.load_from_checkpoint(args.output_dir)
        ranks = {name: getattr(trainer.state, name) for name in ("is_local_process_zero", "is_world_process_zero")}
        trainer.state = replace(TrainerState.load_from_json(output.path / TRAINER_STATE_NAME), **ranks)
        metrics |= run.metrics
    elif args.do_train:
        resume_from = output.resume_point()
        args.overwrite_output_dir &= not args.benchmark  # A benchmark saves nothing in the earlier run's place.
        trained = trainer.train(resume_from_checkpoint=resume_from)
        if (earlier := _results_if_finished(trainer, trained.metrics)) is not None:
            return _report_finished(trainer, earlier, test_dataset)
        if not args.benchmark:
            trainer.save_model()
            if trainer.is_world_process_zero():
                for file in output.other_kind_files(saves_adapter=trainer.model.lora_config is not None):
                    file.unlink()
            _announce_saved(trainer)
        metrics |= _recorded(trainer, "train", trained.metrics)
    elif args.resume_from_checkpoint:
        trainer.loop_internals.load_from_checkpoint(args.resume_from_checkpoint)
    if args.do_eval:
        metrics |= _recorded(trainer, "eval", trainer.evaluate())
    if args.do_predict:
        metrics |= _recorded(trainer, "test", trainer.evaluate(test_dataset, metric_key_prefix="test"))
    return metrics


def _announce_saved(trainer: Trainer) -> None:
    args, state = trainer.args, trainer.state
    if args.load_best_model_at_end and state.best_model_checkpoint:
        best = Path(state.best_model_checkpoint).name
        notice(f"The best checkpoint is {best}, where {args.metric_for_best_model} is {state.best_metric:g}.")
    notice(f"The {'adapter' if trainer.model.lora_config else 'model'} is saved in {args.output_dir}.")


def _results_if_finished(trainer: Trainer, trained: dict[str, Any]) -> dict[str, Any] | None:
    """Return the stored training metrics, if this run made no update and has nothing left to write."""
    step, args = trainer.state.global_step, trainer.args
    is_rerun = step > 0 and step == trainer.loop_internals.first_step and trainer.is_world_process_zero()
    found = None
    if is_rerun and (run := finished_run(Path(args.output_dir))):
        # At the same step, another loss means that the run was rewound and trained again, and the model is the old one.
        is_written = (run.step, run.metrics["train_loss"]) == (step, trained["train_loss"]) and not run.lacks_evaluation
        found = run.metrics if (is_written or run.step > step) and _is_intact(trainer, Path(args.output_dir)) else None
    return trainer.engine.topology.world.broadcast_object(found)


def _report_finished(trainer: Trainer, trained: dict[str, Any], test_dataset: Any) -> dict[str, Any]:
    """Show the finished run's metrics, and change no file."""
    args, metrics = trainer.args, dict(trained)
    notice(f"The run in {args.output_dir} has finished already. There is nothing to train, and no file is changed.")
    trainer.log_metrics("train", trained)
    if args.do_eval or args.do_predict:
        # It may be newer than the last checkpoint.
        trainer.loop_internals.load_from_checkpoint(args.output_dir)
    with trackers_muted(trainer.callback_handler):
        for split, dataset, is_asked in ("eval", None, args.do_eval), ("test", test_dataset, args.do_predict):
            if is_asked:
                metrics |= (scores := trainer.evaluate(dataset, metric_key_prefix=split))
                trainer.log_metrics(split, scores)
    return metrics


def _is_intact(trainer: Trainer, folder: Path) -> bool:
    try:
        trainer.model.read_pretrained(folder)
        for file in filter(Path.exists, (folder / name for name in _JSON_FILES)):
            read_json(file)
    except UserError as error:
        warn_once(f"The final model is damaged, so it is written again from the checkpoint. {error}")
        return False
    return True


def _recorded(trainer: Trainer, split: str, metrics: dict[str, Any]) -> dict[str, Any]:
    trainer.log_metrics(split, metrics)
    trainer.save_metrics(split, metrics)
    if trainer.args.do_train:
        trainer.save_state()
    return metrics
