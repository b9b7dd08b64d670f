"""`Checkpoints`, through which the Trainer saves and loads."""

import os
import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any

from paddletrainer.arguments import TrainingArguments
from paddletrainer.checkpoint import changes, folders, model, output, resume
from paddletrainer.checkpoint.agreement import together, writing
from paddletrainer.checkpoint.background import Copier, StateWriter
from paddletrainer.checkpoint.foreign import adapters
from paddletrainer.checkpoint.manifest import DamagedError, is_checkpoint
from paddletrainer.checkpoint.record import TRAIN_DATA, RunRecord
from paddletrainer.checkpoint.signals import StopRequest
from paddletrainer.checkpoint.snapshot import Snapshot, copied_bytes
from paddletrainer.checkpoint.sources import ModelFolder
from paddletrainer.checkpoint.writer import Save
from paddletrainer.distributed import topology
from paddletrainer.distributed.rng import RandomState
from paddletrainer.engine import Engine
from paddletrainer.monitoring.messages import logger, notice, warn_once
from paddletrainer.state import Progress, TrainerControl, TrainerState


class Checkpoints:
    """The checkpoints of one Trainer. All ranks call each method, in the same order."""

    def __init__(self, args: TrainingArguments) -> None:
        self._args, self._world = args, topology.current().world
        self._stop = StopRequest()
        self._copier = Copier()
        self._state_writer = StateWriter()
        self._stopped_by = 0
        self._is_training = self._holds_output = self._reserves_copies = False
        self._last_save = time.monotonic()
        self._staged: Path | None = None
        self._in_background: Save | None = None
        self._source: ModelFolder | None = None
        with writing(self._output_dir):
            self._output_dir.mkdir(parents=True, exist_ok=True)
        # A script may evaluate before it trains. The results that it writes then are not an earlier run's.
        self._earlier_results = output.result_files(self._output_dir)

    @property
    def stop(self) -> StopRequest:
        return self._stop

    @contextmanager
    def training(self) -> Iterator[None]:
        """Wrap a run. The block ends when all saves are on disk. After a stop signal, it ends the process."""
        with self._stop.listening(), self._holding_output():
            self._is_training, self._stopped_by, self._last_save = True, 0, time.monotonic()
            self._reserves_copies = self._args.saves_in_background
            try:
                yield
                self.wait()
            finally:
                self._is_training, self._source, self._copier = False, None, Copier()
                self._join_writer()
        if self._stopped_by:
            notice(f"Stopped by {signal.Signals(self._stopped_by).name}. The checkpoint in {self._output_dir} is safe.")
            raise SystemExit(128 + self._stopped_by)

    def poll(
        self,
        state: TrainerState,
        control: TrainerControl,
        engine: Engine,
        largest_of_ranks: Callable[[Sequence[float]], Sequence[float]],
    ) -> None:
        """After an update, act on what any rank has seen: a signal, a save that is due, or a failed writer.

        The caller makes the one exchange, `largest_of_ranks`, so that its own values can travel in it.
        """
        minutes = self._args.save_minutes
        is_due = control.should_save or bool(minutes and time.monotonic() - self._last_save >= 60 * minutes)
        events = self._stop.number, is_due, self._in_background is not None and self._in_background.has_failed
        stopped_by, should_save, has_failed = largest_of_ranks(events)
        if has_failed:
            self.wait()
        control.should_save = bool(should_save or stopped_by)
        if self._reserves_copies and not (self._copier.is_used or control.should_save):
            self._copier.reserve(copied_bytes(self._args, engine))  # The optimizer has its state by now.
        if stopped_by:
            self._stopped_by = int(stopped_by)
            state.preempted = control.should_training_stop = True
            notice(f"Saving step {state.global_step}, then stopping. A second Ctrl-C stops at once.")

    def wait(self) -> None:
        """Wait until the checkpoint that is being written is on disk."""
        if self._in_background is not None:
            self._in_background.finish()
            self._in_background = None

    # Saving

    @contextmanager
    def saving(self, engine: Engine, progress: Progress, callbacks: Iterable[Any]) -> Iterator[Path]:
        """Yield a folder for further files. When the block ends, it becomes `checkpoint-<step>`."""
        self.wait()
        args, state = self._args, progress.state
        in_background = args.saves_in_background and self._is_training
        self._source = None
        with self._holding_output():
            target = self._output_dir / f"checkpoint-{state.global_step}"
            save = Save(target, engine, args.save_total_limit, state.best_model_checkpoint)
            try:
                with self._staging(save):
                    yield save.folder
                    if self._world.rank == 0:
                        self._warn_of_later_checkpoints(state.global_step)
                copier = self._copier if in_background else None
                snapshot = Snapshot(args, engine, progress, callbacks, copier, self._state_writer)
                if in_background:
                    self._in_background = save.start(snapshot)
                else:
                    save.write(snapshot)
            except BaseException:
                save.discard()
                raise
        self._last_save = time.monotonic()

    def save_model(self, folder: Path, engine: Engine, processors: list[Any], state_dict: Any) -> None:
        """Write the whole model. The folder of `saving` gets all but the weights, which the ranks store."""
        if self._staged is not None and folder.resolve() == self._staged.resolve():
            if adapters.is_adapter(engine.model):  # It is small enough to be stored twice.
                model.save_model(folder, engine, self._args, processors, None)
            elif self._world.rank == 0:
                model.write_config(folder, engine.model)
                model.write_companions(folder, self._args, processors)
            return
        self.wait()
        with self._holding_output() if folder.resolve() == self._output_dir.resolve() else nullcontext():
            model.save_model(folder, engine, self._args, processors, state_dict)

    def set_aside_earlier_run(self, resumed: Path | None) -> bool:
        """Move away the checkpoints that this run does not continue, and return whether it overwrites a run."""
        overwrites = False
        with together(self._world), writing(self._output_dir):
            if self._world.rank == 0:
                found = folders.all_checkpoints(self._output_dir)
                earlier = list(takewhile(lambda path: not resumed or path.resolve() != resumed.resolve(), found))
                if overwrites := bool(earlier) or not found:
                    unchanged = self._earlier_results & output.result_files(self._output_dir)
                    output.set_aside(self._output_dir, earlier, [path for path, _ in unchanged])
        return bool(self._world.broadcast_object(overwrites))

    # Loading

    def find(
        self, resume_from_checkpoint: str | os.PathLike[str] | bool | None, weights_only: bool = False
    ) -> Path | None:
        """Verify and return the folder to load. True stands for the newest intact checkpoint in `output_dir`."""
        if not resume_from_checkpoint:
            return None
        self.wait()
        if resume_from_checkpoint is True:
            self._source = resume.newest_intact(self._args, self._world, weights_only)
            return self._source.folder
        return self._opened(Path(resume_from_checkpoint).expanduser(), weights_only).folder

    def compare(self, folder: Path, record: RunRecord) -> tuple[RunRecord, changes.Resets]:
        """Raise if this run may not resume from `folder`. Otherwise return its record from now on, and what it resets.

        That record keeps what only the stored one knows, such as the evaluation data of a run that now has none.
        """
        args = self._args
        with together(self._world):
            try:
                stored = changes.stored_record(folder)
            except DamagedError:  # `find` has verified the record, unless only the weights are needed.
                stored = RunRecord()
        found = record.changes_since(stored)
        changes.refuse_changes(found, record, args, folder)
        kept = RunRecord() if args.ignore_load_lr_and_optim else stored.without(found)
        resets = changes.decide_resets(found, args, folder)
        if TRAIN_DATA not in stored.parts and is_checkpoint(folder) and (progress := self.stored_progress(folder)):
            by_data = changes.check_unrecorded_data(record, args, folder, progress, self._opened(folder).settings())
            resets = replace(by_data, best_score=resets.best_score)
        return kept.updated(record), resets

    def load_weights(self, folder: Path, engine: Engine) -> None:
        source = self._opened(folder, weights_only=True)
        self._source = source if self._is_training else None
        resume.load_weights(source, engine)

    def stored_progress(self, folder: Path) -> Progress | None:
        """Return the stored run's progress, or None if this run counts from step 0."""
        source = self._opened(folder)
        return source.progress() if source.continues_run else None

    def read_progress(self, folder: Path, resets: changes.Resets | None = None) -> Progress | None:
        """Return the progress to resume from, with `resets` applied, and tell the user what has changed."""
        progress = resume.read_progress(self._opened(folder))
        if progress:
            (resets or changes.Resets()).apply(progress)
            resume.locate_best_checkpoint(progress.state, folder)
        return progress

    def load_training_state(self, folder: Path, engine: Engine, callbacks: Iterable[Any]) -> RandomState | None:
        """Load all but the weights into a prepared engine, and return the RNG state for the loop to restore."""
        source, self._source = self._opened(folder), None
        return resume.load_training_state(source, engine, callbacks)

    @property
    def _output_dir(self) -> Path:
        return Path(self._args.output_dir)

    def _opened(self, folder: Path, weights_only: bool = False) -> ModelFolder:
        weights_only = weights_only or self._args.ignore_load_lr_and_optim
        if self._source is None or self._source.folder != folder or (self._source.weights_only and not weights_only):
            self._source = resume.open_verified(folder, self._args, self._world, weights_only)
        return self._source

    @contextmanager
    def _holding_output(self) -> Iterator[None]:
        held_before = self._holds_output
        with nullcontext() if held_before else output.claim(self._output_dir, self._world):
            self._holds_output = True
            try:
                yield
            finally:
                self._holds_output = held_before

    @contextmanager
    def _staging(self, save: Save) -> Iterator[None]:
        self._staged = save.folder
        try:
            with together(self._world), writing(save.target):
                save.folder.mkdir(parents=True, exist_ok=True)
                yield
        finally:
            self._staged = None

    def _join_writer(self) -> None:
        """Let a background save finish without collectives, because after an error the other ranks may be gone."""
        save, self._in_background = self._in_background, None
        if save is not None and (error := save.join()) and error is not sys.exc_info()[1]:
            logger.error(str(error))
            save.discard()

    def _warn_of_later_checkpoints(self, step: int) -> None:
        newest = folders.newest_first(self._output_dir)[:1]
        if newest and (folders.step_of(newest[0]) or 0) > step:
            warn_once(
                f"{newest[0]} is from a run that had come further than this one. It is left alone, and while it is "
                "intact, resume_from_checkpoint=True takes it. Remove it if that is not what you want."
            )
