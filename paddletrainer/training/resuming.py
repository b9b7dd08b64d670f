"""Brings a Trainer back to the state of a checkpoint."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from paddle.optimizer.lr import ReduceOnPlateau

from paddletrainer.callbacks.flow import EarlyStoppingCallback
from paddletrainer.callbacks.muting import has_reported_end, trackers_muted
from paddletrainer.checkpoint.changes import Resets
from paddletrainer.checkpoint.manifest import DamagedError
from paddletrainer.data.loading.feed import Feed
from paddletrainer.distributed.rng import RandomState
from paddletrainer.monitoring.messages import warn_once
from paddletrainer.state import Progress
from paddletrainer.training.interface import TrainerInterface
from paddletrainer.training.loop import TrainingLoop
from paddletrainer.training.plan import Plan


class Resumer:
    """The steps that start one run, in the order in which they are called. A new run has no `checkpoint`."""

    def __init__(self, trainer: TrainerInterface, checkpoint: Path | None) -> None:
        self._trainer, self._checkpoint, self._checkpoints = trainer, checkpoint, trainer.loop_internals.checkpoints
        self._stored: Progress | None = None
        self._resets = Resets()

    def load_weights_and_progress(self, feed: Feed) -> Progress:
        """Compare this run with the stored one, load its weights, and return the point from which to train."""
        args, internals = self._trainer.args, self._trainer.loop_internals
        record = internals.describe_run()
        if self._checkpoint:
            record, self._resets = self._checkpoints.compare(self._checkpoint, record)
            args.run_record = record.to_dict()
            internals.load_from_checkpoint(str(self._checkpoint))
            self._stored = self._checkpoints.read_progress(self._checkpoint, self._resets)
        progress = self._stored or Progress()
        # Rewinding a complete epoch or a finished run would train more with every rerun.
        if args.ignore_data_skip and feed.updates_left(progress.position) != 0:
            plan = Plan.make(args, feed, progress.position, progress.state.global_step)
            if plan.has_steps_left(progress):
                progress.position.rows = 0
        return progress

    def load_training_state(self, loop: TrainingLoop) -> RandomState | None:
        """Load the state of the optimizers and the callbacks, and return the RNG state for the loop to restore."""
        if self._checkpoint is None:
            return None
        callbacks = [*self._trainer.callback_handler.all_callbacks, *loop.stateful]
        rng_state = self._checkpoints.load_training_state(self._checkpoint, self._trainer.engine, callbacks)
        if self._resets.best_score:
            for callback in callbacks:
                if isinstance(callback, EarlyStoppingCallback):
                    callback.early_stopping_patience_counter = 0
            for schedule in self._trainer.engine.optimizers.schedules:
                if isinstance(schedule, ReduceOnPlateau):
                    schedule.best, schedule.num_bad_epochs = None, 0
        return rng_state

    def take_over_output_dir(self, loop: TrainingLoop) -> AbstractContextManager[None]:
        """Move the checkpoints of an overwritten run aside, and return the block to train in.

        For the rerun of a finished run, that block mutes the trackers, so that they report the end only once.
        """
        trainer, resumed = self._trainer, self._checkpoint if self._stored else None
        overwrites = trainer.args.overwrite_output_dir and self._checkpoints.set_aside_earlier_run(resumed)
        is_rerun = resumed and not overwrites and not loop.plan.has_steps_left(loop.progress)
        if is_rerun and trainer.engine.topology.world.broadcast_object(has_reported_end(trainer.args.output_dir)):
            return trackers_muted(trainer.callback_handler)
        return nullcontext()


def load_best_model(trainer: TrainerInterface) -> None:
    """Load the weights of the run's best checkpoint, if it has one."""
    if best := trainer.state.best_model_checkpoint:
        trainer.loop_internals.checkpoints.wait()
        try:
            trainer.loop_internals.load_from_checkpoint(best)
        except DamagedError as error:  # An error here would also lose the last weights.
            warn_once(f"The best model cannot be loaded, so the model keeps the weights of the last step. {error}")
