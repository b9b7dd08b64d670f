"""Choosing a checkpoint, and resuming a run from it."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from paddletrainer.arguments import TrainingArguments
from paddletrainer.checkpoint import folders, optimizers, transfer
from paddletrainer.checkpoint.agreement import together
from paddletrainer.checkpoint.foreign import adapters, fused
from paddletrainer.checkpoint.manifest import DamagedError, stays_inside
from paddletrainer.checkpoint.pieces import StoredTensors
from paddletrainer.checkpoint.snapshot import settings_of
from paddletrainer.checkpoint.sources import ModelFolder, open_source
from paddletrainer.distributed.group import Group
from paddletrainer.distributed.rng import RandomState
from paddletrainer.engine import Engine
from paddletrainer.errors import UserError
from paddletrainer.io.json_file import read_json
from paddletrainer.monitoring.messages import notice, warn_once
from paddletrainer.state import TRAINER_STATE_NAME, Progress, TrainerState


def open_verified(folder: Path, args: TrainingArguments, world: Group, weights_only: bool = False) -> ModelFolder:
    """Open a folder. The ranks share the checksum work, and all raise `DamagedError` if one finds damage."""
    damage = None
    with together(world):
        try:
            source = open_source(folder, args, weights_only)
            source.verify(world)
        except DamagedError as error:
            damage = str(error)
    if damage := next(filter(None, world.gather_objects(damage)), None):
        raise DamagedError(damage)
    return source


def newest_intact(args: TrainingArguments, world: Group, weights_only: bool = False) -> ModelFolder:
    output_dir = Path(args.output_dir)
    candidates = world.broadcast_object([path.name for path in folders.newest_first(output_dir)])
    for name in candidates:
        try:
            return open_verified(output_dir / name, args, world, weights_only)
        except DamagedError as error:
            warn_once(f"{name} is skipped. {error}")
    if folders.all_checkpoints(output_dir):
        raise UserError(folders.all_damaged_message(output_dir))
    raise UserError(
        f"resume_from_checkpoint is true, but output_dir={output_dir} holds no valid checkpoint. "
        "Leave it unset to train from the start."
    )


def load_weights(source: ModelFolder, engine: Engine) -> None:
    model, rank_ordered = engine.model, fused.rank_ordered(engine)
    with together(engine.topology.world):
        stored, (degree, stored_by_rank) = source.weights(model), source.tensor_split()
        # Checkpoints of earlier releases do not list their fused weights.
        known = {*rank_ordered, *stored_by_rank, *fused.named_as_fused(model, stored if degree > 1 else ())}
        by_rank = [name for name in stored if name in known]
        fused.refuse_other_degree(by_rank, degree, engine.topology.tensor.size, source.folder)
        live = transfer.model_weights(engine, stored)
        masters = source.masters(model) if transfer.would_use_masters(live, stored) else StoredTensors()
    transfer.load_all(engine, live, stored, masters, source.folder)
    if adapters.is_adapter(model):
        adapters.mark_initialized(model)


def read_progress(source: ModelFolder) -> Progress | None:
    if not source.continues_run:
        notice(f"Training starts at step 0, with the weights of {source.folder}.")
        return None
    args, progress = source.args, source.progress()
    notice(f"Resuming from {source.folder}, after step {progress.state.global_step}.")
    before, now = settings_of(args) | source.settings(), settings_of(args)
    if before["global_batch"] != now["global_batch"]:
        warn_once(
            f"The global batch has changed from {before['global_batch']} to {now['global_batch']} rows. "
            + ("The epoch starts again" if args.ignore_data_skip else "The run continues from the next unseen row")
            + ", and its steps are no longer those of the uninterrupted run."
        )
    if before["order_seed"] != now["order_seed"] and progress.position.rows and not args.ignore_data_skip:
        warn_once(
            "seed or dataloader_shuffle has changed, and with it the order of rows. "
            "The rest of this epoch may repeat some rows and leave out others."
        )
    return progress


def load_training_state(source: ModelFolder, engine: Engine, callbacks: Iterable[Any]) -> RandomState | None:
    if not source.continues_run:
        return None
    world, model, now = engine.topology.world, engine.model, settings_of(source.args)
    with together(world):
        stored, masters, outside = source.weights(model), source.masters(model), source.outside_model()
        optimizer_state = source.optimizer_state(model)
    if outside:
        transfer.load_all(engine, transfer.weights_outside_model(engine), outside, masters, source.folder)
    length_changed = any(now[name] != value for name, value in source.settings().items() if name != "order_seed")
    optimizers.restore(engine, optimizer_state, source.folder, length_changed)
    transfer.load_masters(engine, stored, masters)
    with together(world):
        source.restore_callbacks(engine, callbacks)
        return source.random_state(engine)


def locate_best_checkpoint(state: TrainerState, resumed: Path) -> None:
    """Find the best checkpoint beside the resumed one. The stored path may lead anywhere, so only its step counts."""
    if state.best_model_checkpoint is None:
        return
    recorded = Path(str(state.best_model_checkpoint))
    step = folders.step_of(recorded)
    beside = (path for path in folders.newest_first(resumed.parent) if folders.step_of(path) == step)
    best = resumed if step == state.global_step else next((path for path in beside if _may_be_best(path, state)), None)
    state.best_model_checkpoint = None if best is None else str(best)
    if best is None:
        warn_once(
            f"The best checkpoint so far, {recorded}, is gone: it is not beside {resumed}. "
            "Only one that beats its score will take its place."
        )


def _may_be_best(checkpoint: Path, state: TrainerState) -> bool:
    """Rule out another run's checkpoint of the same step by its best score. A damaged state file proves nothing."""
    with suppress(UserError):
        if stays_inside(checkpoint, TRAINER_STATE_NAME):
            return bool(read_json(checkpoint / TRAINER_STATE_NAME).get("best_metric") == state.best_metric)
    return True
