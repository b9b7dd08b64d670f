"""The reference model's scores.

The reference never changes. So the starting model scores the pairs once, and no second model is held while training.
"""

import hashlib
from contextlib import suppress
from pathlib import Path

import numpy as np
import paddle

from paddletrainer.data.order import Batching, GlobalBatchSampler
from paddletrainer.logs import notice
from paddletrainer.models import lora
from paddletrainer.recipes.dpo.pairs import ScoredPairs
from paddletrainer.state import TRAINER_STATE_NAME, TrainerState
from paddletrainer.trainer import Trainer

_FOLDER = "reference_scores"


def score_with_reference(trainer: Trainer, checkpoint: Path | None) -> None:
    """Score all that the run will read, before its weights change. Every rank must call it.

    The scores are kept in `output_dir`, where a run that resumes from `checkpoint` finds them.
    """
    if pairs := trainer.train_dataset:
        _score(trainer, pairs, _rows_to_train(trainer, checkpoint), checkpoint)
    if pairs := trainer.eval_dataset:
        _score(trainer, pairs, np.arange(len(pairs)), checkpoint)


def _rows_to_train(trainer: Trainer, checkpoint: Path | None) -> np.ndarray:
    """All rows, or the start of the first epoch's order if `max_steps` ends the run within it."""
    args, sampler = trainer.args, trainer._get_train_sampler()
    if args.max_steps <= 0:
        return np.arange(sampler.size)
    state = TrainerState()
    if checkpoint:
        with suppress(OSError, ValueError, TypeError):  # The Trainer tells of a damaged checkpoint.
            state = TrainerState.load_from_json(checkpoint / TRAINER_STATE_NAME)
    # The steps before a resume may have had a larger global batch.
    ahead = max(0, state.consumed_samples - state.global_step * sampler.batching.global_size)
    count = ahead + args.max_steps * sampler.batching.global_size
    if count > sampler.rows:
        return np.arange(sampler.size)
    return np.array(next(iter(GlobalBatchSampler(sampler.size, Batching(count), sampler.seed))))


def _score(trainer: Trainer, pairs: ScoredPairs, rows: np.ndarray, checkpoint: Path | None) -> None:
    model, world = trainer.model, trainer.engine.topology.world
    if not len(pairs.unscored(rows)):
        return
    identity = f"{pairs.rows.folder.name} {model.config.name_or_path} {model.lora_config is None}"
    name = f"{hashlib.sha256(identity.encode()).hexdigest()[:16]}.npy"
    if checkpoint:
        if world.rank == 0:
            pairs.load(checkpoint.parent / _FOLDER / name)
        pairs.scores = world.broadcast_object(pairs.scores).copy()
    if len(rows := pairs.unscored(rows)):
        notice(f"Scoring {len(rows)} rows of pairs with the reference model.")
        loader = trainer.get_test_dataloader(paddle.io.Subset(pairs, rows.tolist()))
        with lora.disabled(model):
            pairs.scores[rows] = trainer.evaluation_loop(loader, "Prediction", prediction_loss_only=False).predictions
    if world.rank == 0 and trainer.args.do_train and not trainer.args.benchmark:
        with suppress(OSError):  # The Trainer tells of an output_dir that cannot be written.
            pairs.save(Path(trainer.args.output_dir, _FOLDER, name))
