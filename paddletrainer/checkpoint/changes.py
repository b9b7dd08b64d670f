"""What every Trainer can record of its run, and what a resume does when the record has changed."""

import math
from collections.abc import Sized
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paddletrainer.arguments import TrainingArguments
from paddletrainer.checkpoint import names
from paddletrainer.checkpoint.foreign import adapters
from paddletrainer.checkpoint.manifest import Manifest, is_checkpoint
from paddletrainer.checkpoint.record import (
    ADAPTER,
    BEST_MODEL,
    EVAL_DATA,
    LOSS,
    MODEL,
    TRAIN_DATA,
    Change,
    RecordPart,
    RunRecord,
)
from paddletrainer.data.loading.loaders import has_length, is_stream
from paddletrainer.engine import Engine
from paddletrainer.errors import UserError
from paddletrainer.io.json_file import read_json
from paddletrainer.monitoring.messages import notice, warn_once
from paddletrainer.state import TRAINER_STATE_NAME, Position, Progress
from paddletrainer.training.protocols import BuiltInModel, offers

_TITLES = {
    MODEL: "The base model",
    ADAPTER: "The adapter",
    LOSS: "The loss",
    TRAIN_DATA: "The training data",
    EVAL_DATA: "The evaluation data",
    BEST_MODEL: "The metric that chooses the best model",
}


@dataclass(frozen=True)
class Resets:
    """The parts of the stored state that a resumed run discards."""

    epoch_position: bool = False
    best_score: bool = False
    #: If set, the run continues at the start of this epoch.
    next_epoch: int | None = None

    def apply(self, progress: Progress) -> None:
        if self.epoch_position:
            progress.position.rows = 0
        if self.next_epoch is not None:
            progress.position = Position(self.next_epoch)
        if self.best_score:
            progress.state.best_metric = progress.state.best_model_checkpoint = None


def describe_run(args: TrainingArguments, model: Any, train_dataset: Any, eval_dataset: Any) -> RunRecord:
    """Return the record of a run with any model and any data. A recipe adds what else it knows."""
    identities = {
        TRAIN_DATA: _row_counts(train_dataset),
        EVAL_DATA: _row_counts(eval_dataset),
        BEST_MODEL: _metric(args.metric_for_best_model, args.greater_is_better),
    }
    if identities[EVAL_DATA]:
        identities[EVAL_DATA]["max_evaluate_steps"] = max(args.max_evaluate_steps, 0)
    if offers(model, BuiltInModel) and model.lora_config:
        identities[ADAPTER] = _scale(model.lora_config.scale)
        # A checkpoint holds the adapter alone, so it fits only the base that it was trained on.
        identities[MODEL] = {"quantization": model.quantization and str(model.quantization)}
        if fingerprint := model.weights_fingerprint:
            identities[MODEL]["weights"] = fingerprint
    return RunRecord({name: RecordPart(identity) for name, identity in identities.items() if identity})


def describe_foreign_adapter(engine: Engine) -> RunRecord:
    """Return what a resume must find unchanged under a `LoRAModel` or its like. Every rank must call it."""
    if not adapters.is_adapter(model := engine.model):
        return RunRecord()
    parts = {MODEL: RecordPart({"frozen_weights": adapters.base_fingerprint(engine)})}
    if scale := getattr(getattr(model, "lora_config", None), "scaling", None):
        parts[ADAPTER] = RecordPart(_scale(scale))
    return RunRecord(parts)


def stored_record(folder: Path) -> RunRecord:
    """Return a checkpoint's record. If it has none, derive what is possible from the files beside the weights."""
    if not is_checkpoint(folder):
        return RunRecord()
    manifest = Manifest.open(folder)
    manifest.check([names.RUN])
    manifest.verify([names.RUN])
    if (stored := read_json(folder / names.RUN).get("record")) is not None:
        return RunRecord.from_dict(stored)
    identities = {}
    if manifest.is_intact(names.ARGUMENTS):
        args = read_json(folder / names.ARGUMENTS)
        identities[BEST_MODEL] = _metric(args.get("metric_for_best_model"), args.get("greater_is_better"))
    if manifest.is_intact(names.ADAPTER_CONFIG):
        lora = read_json(folder / names.ADAPTER_CONFIG)
        identities[ADAPTER] = _scale(lora["lora_alpha"] / (math.sqrt(lora["r"]) if lora["use_rslora"] else lora["r"]))
        identities[MODEL] = {"quantization": None}  # A run without a record is older than quantization.
    return RunRecord({name: RecordPart(identity) for name, identity in identities.items() if identity})


def refuse_changes(changes: list[Change], record: RunRecord, args: TrainingArguments, checkpoint: Path) -> None:
    """Raise an error for changes with which a run may continue only if the user says so."""
    stopping = {MODEL, ADAPTER, LOSS}
    # A number of rows alone is weak evidence: a script may grow its data set, or size it by the steps that are left.
    if "digest" in record.parts.get(TRAIN_DATA, RecordPart()).identity and not args.ignore_data_skip:
        stopping.add(TRAIN_DATA)
    refused = [change for change in changes if change.part in stopping]
    if not refused or args.resume_despite_changes or args.ignore_load_lr_and_optim:
        return
    cure = "set resume_despite_changes"
    if all(change.part == TRAIN_DATA for change in refused):
        cure = "set ignore_data_skip (the epoch starts again) or resume_despite_changes (the row number is kept)"
    raise UserError(
        f"{checkpoint} belongs to a run that differs from this one. {' '.join(map(_sentence, refused))} "
        "To resume that run, undo the change. To start a new run, choose another output_dir or set "
        f"overwrite_output_dir, and leave resume_from_checkpoint unset. To continue with the change, {cure}."
    )


def decide_resets(changes: list[Change], args: TrainingArguments, checkpoint: Path) -> Resets:
    """Warn of each change that the run continues with, and return what the changes reset."""
    restarts_epoch = args.ignore_data_skip or not args.resume_despite_changes
    for change in changes:
        if args.ignore_load_lr_and_optim:
            outcome = "Only its weights are loaded." if change.part in (MODEL, ADAPTER) else None
        elif change.part != TRAIN_DATA:
            outcome = "Earlier scores cannot be compared with new ones, so the best score is reset."
        elif restarts_epoch:
            outcome = "The current epoch starts again from its first row."
        else:
            outcome = "The run continues at the same row number, so it may repeat some rows and leave out others."
        if outcome:
            warn_once(f"{checkpoint} belongs to a run that differs from this one. {_sentence(change)} {outcome}")
    parts = {change.part for change in changes}
    return Resets(epoch_position=TRAIN_DATA in parts and restarts_epoch, best_score=bool(parts - {TRAIN_DATA}))


def check_unrecorded_data(
    record: RunRecord, args: TrainingArguments, checkpoint: Path, progress: Progress, settings: dict[str, Any]
) -> Resets:
    """Compare a recipe's data with a checkpoint that has no record, by the number of updates in an epoch.

    The cause of a change may be an upgrade, which the user cannot undo. So an unfinished run continues.
    """
    data, state, batch = record.parts.get(TRAIN_DATA, RecordPart()).identity, progress.state, settings["global_batch"]
    if "digest" not in data or not data.get("rows"):  # A script may have a sampler of its own.
        return Resets()
    before = _updates_per_epoch(progress, batch)
    now = data["rows"] // batch if args.dataloader_drop_last else math.ceil(data["rows"] / batch)
    if before in (None, now):
        notice(f"{checkpoint} has no record of its data, so a change of the tokens would go unnoticed.")
        return Resets()
    detail = f"an epoch had {before} updates and now has {now} (an upgrade may have changed how the rows are prepared)"
    change = Change(TRAIN_DATA, [detail])
    has_same_length = (args.max_steps, args.num_train_epochs) == (settings["max_steps"], settings["num_train_epochs"])
    if has_same_length and state.global_step >= state.max_steps:
        warn_once(f"{_sentence(change)} The run of {checkpoint} has made all its updates, and is not trained further.")
        return Resets(next_epoch=state.num_train_epochs)
    is_named = isinstance(args.resume_from_checkpoint, str)
    if has_same_length and not is_named and _final_step(args) >= state.max_steps:
        # The run finished after this checkpoint, and its last updates would now give another model.
        refuse_changes([change], record, args, checkpoint)
    if state.epoch == progress.position.epoch + 1:
        warn_once(f"{_sentence(change)} The run of {checkpoint} continues with its next epoch.")
        return Resets(next_epoch=progress.position.epoch + 1)
    return decide_resets([change], args, checkpoint)


def _final_step(args: TrainingArguments) -> int:
    """Return the step of the final model in `output_dir`, or 0."""
    with suppress(UserError):
        return read_json(Path(args.output_dir, TRAINER_STATE_NAME)).get("global_step", 0)
    return 0


def _updates_per_epoch(progress: Progress, global_batch: int) -> int | None:
    """Return the length of the stored run's epochs, or None if an earlier resume has made its counters ambiguous."""
    state, position = progress.state, progress.position
    if position.rows:
        updates, rest = divmod(position.rows, global_batch)
        fraction = (state.epoch or 0) - position.epoch
        return round(updates / fraction) if fraction > 0 and not rest else None
    updates = math.ceil(state.consumed_samples / max(position.epoch, 1) / global_batch)
    return updates if updates and updates * position.epoch == state.global_step else None


def _sentence(change: Change) -> str:
    return f"{_TITLES[change.part]} has changed: {'; '.join(change.details)}."


def _row_counts(dataset: Any) -> dict[str, Any]:
    if isinstance(dataset, dict):
        return {"rows": {str(name): _row_counts(each).get("rows") for name, each in dataset.items()}}
    # The length of a stream may be that of this rank's share, which changes with the layout.
    has_rows = isinstance(dataset, Sized) and has_length(dataset) and not is_stream(dataset)
    return {"rows": len(dataset)} if has_rows else {}


def _metric(name: str | None, greater_is_better: bool | None) -> dict[str, Any]:
    if name is None:
        return {}
    return {"metric_for_best_model": name.removeprefix("eval_"), "greater_is_better": bool(greater_is_better)}


def _scale(scale: float) -> dict[str, Any]:
    return {"scale": round(float(scale), 6)}
