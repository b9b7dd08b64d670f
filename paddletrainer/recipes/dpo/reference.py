"""DPO's reference model: which weights it has, and its scores.

The reference never changes. So it scores the pairs once before training, and no second model is held while training.
A script may bring further pairs later. For those, the starting values of the trained weights are kept on the host.
"""

import hashlib
import math
from contextlib import nullcontext, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from paddletrainer.checkpoint.folders import newest_first
from paddletrainer.checkpoint.manifest import DamagedError, Manifest, is_checkpoint
from paddletrainer.checkpoint.record import MODEL
from paddletrainer.checkpoint.sources import open_source
from paddletrainer.data.loading.order import Batching, GlobalBatchSampler
from paddletrainer.errors import UserError
from paddletrainer.io.json_file import read_json, write_json
from paddletrainer.models import lora
from paddletrainer.models.causal_lm import CausalLM
from paddletrainer.models.lora.adapter_files import Adapter
from paddletrainer.models.weights import hub
from paddletrainer.models.weights.fingerprint import fingerprint
from paddletrainer.monitoring.messages import notice
from paddletrainer.recipes.dpo.pairs import ScoredPairs
from paddletrainer.recipes.dpo.starting_weights import StartingWeights
from paddletrainer.recipes.record import digest
from paddletrainer.recipes.starting_model import StartingModel
from paddletrainer.state import TRAINER_STATE_NAME, TrainerState
from paddletrainer.trainer import Trainer
from paddletrainer.training.model_calls import temporary_mode

_IDENTITY_FILE, _SCORES_FOLDER = "dpo_reference.json", "reference_scores"


@dataclass(frozen=True)
class ReferenceIdentity:
    """Each checkpoint stores this, so that a resumed run keeps its reference."""

    #: A hub name or an absolute path.
    model: str
    revision: str | None = None
    #: A digest of the stored adapter that the run started from.
    adapter: str | None = None
    #: The folder from which `resume_from_checkpoint` gave the weights of step 0, and the fingerprint of those weights.
    weights_folder: str | None = None
    weights: str | None = None


class ReferenceModel:
    def __init__(self, model: CausalLM, start: StartingModel) -> None:
        self._model, self._output = model, start.output
        name, adapter = model.config.name_or_path, start.read_adapter(model.config)
        name = str(Path(name).expanduser().resolve()) if hub.is_folder(name) else name
        self._named = ReferenceIdentity(name, model.config.revision, _adapter_digest(adapter) if adapter else None)
        self.identity = self._identify()
        self._unsaved: dict[Path, ScoredPairs] = {}
        self._starting_weights: StartingWeights | None = None

    def keep_weights(self, trainer: Trainer) -> None:
        """Copy the weights that training will change, so that pairs can also be scored after it has begun."""
        self._starting_weights = StartingWeights(trainer.engine)

    def follow(self, checkpoint: Path | None) -> None:
        """Become the reference of the run that resumes from this checkpoint. Without one, stay the same."""
        self._output.checkpoint = checkpoint
        if checkpoint:
            self.identity = self._identify()

    def score(self, trainer: Any) -> None:
        """Score all pairs that the run will read, unless their scores are stored. Every rank must call this."""
        if isinstance(pairs := trainer.train_dataset, ScoredPairs):
            resumed = self._output.checkpoint if self._output.continues_run else None
            self._score(trainer, pairs, _rows_to_train(trainer, resumed))
        elif pairs:
            self.score_all(trainer, pairs)
        if isinstance(trainer.eval_dataset, ScoredPairs):
            self.score_all(trainer, trainer.eval_dataset)

    def score_all(self, trainer: Any, pairs: ScoredPairs | paddle.io.Subset) -> None:
        rows = np.arange(len(pairs))
        while isinstance(pairs, paddle.io.Subset):
            pairs, rows = pairs.dataset, np.asarray(pairs.indices)[rows]
        self._score(trainer, pairs, rows)

    def save(self, folder: Path) -> None:
        """Write the identity beside a saved model. New scores are written only now, so an idle rerun adds no file."""
        write_json(folder / _IDENTITY_FILE, asdict(self.identity))
        while self._unsaved:
            file, pairs = self._unsaved.popitem()
            with suppress(OSError):  # A resumed run computes missing scores again.
                pairs.save(file)

    def _identify(self) -> ReferenceIdentity:
        checkpoint, base = self._output.checkpoint, replace(self._named, adapter=None)
        if not (checkpoint and self._output.continues_run):
            if not self._output.args.do_train:
                return base  # An adapter that is only evaluated would have no rewards against itself.
            if checkpoint:
                return replace(base, weights_folder=str(checkpoint.resolve()), weights=self._fingerprint(checkpoint))
            return self._named
        for folder in (checkpoint, *newest_first(checkpoint.parent)):
            with suppress(DamagedError):  # The Trainer reports a damaged checkpoint, and takes an earlier one.
                if not is_checkpoint(folder) or _IDENTITY_FILE not in (manifest := Manifest.read(folder)).files:
                    return base  # That was the reference of earlier releases, and it is PaddleNLP's.
                manifest.verify([_IDENTITY_FILE])
                return ReferenceIdentity(**read_json(folder / _IDENTITY_FILE))
        return self._named

    def _fingerprint(self, folder: Path) -> str:
        return fingerprint(open_source(folder, self._output.args, weights_only=True).weights(self._model))

    def _score(self, trainer: Any, pairs: ScoredPairs, rows: np.ndarray) -> None:
        pairs.use_reference(self.identity)
        if not len(pairs.unscored(rows)):
            return
        # The name holds no path: a moved model keeps its scores, and other weights at the same path do not.
        base = (trainer.args.run_record or {})[MODEL]["identity"]
        weights = trainer.ref_fingerprint or self.identity.weights
        name = f"{digest([pairs.rows.digest, base, self.identity.adapter, weights])}.safetensors"
        file, world, is_stored = self._output.path / _SCORES_FOLDER / name, trainer.engine.topology.world, False
        if checkpoint := self._output.checkpoint:
            stored = checkpoint.parent / _SCORES_FOLDER / name
            is_stored = world.rank == 0 and pairs.load(stored) and stored.resolve() == file.resolve()
            pairs.scores = world.broadcast_object(pairs.scores).copy()
        if len(rows := pairs.unscored(rows)):
            pairs.scores[rows] = self._predict(trainer, paddle.io.Subset(pairs, rows.tolist()))
        if len(rows) or not is_stored:
            self._unsaved[file] = pairs

    def _predict(self, trainer: Any, rows: paddle.io.Subset) -> np.ndarray:
        if trainer.ref_model:
            notice(f"Scoring {len(rows)} rows of pairs with ref_model.")
            with temporary_mode(trainer, trainer.ref_model, training=False):
                return trainer.score_samples(rows)
        if self._starting_weights:
            with self._starting_weights.applied(loads_others=bool(self.identity.weights_folder)):
                return self._predict_from_start(trainer, rows)
        if trainer.state.global_step:
            raise UserError(
                "The model has been trained, so it cannot score new pairs as the reference. Use DPOTrainer."
            )
        return self._predict_from_start(trainer, rows)

    def _predict_from_start(self, trainer: Any, rows: paddle.io.Subset) -> np.ndarray:
        identity, which = self.identity, ""
        if folder := identity.weights_folder:
            if not Path(folder).is_dir() or self._fingerprint(Path(folder)) != identity.weights:
                raise UserError(
                    f"The run's reference has the weights that {folder} held when the run began, and more pairs must "
                    "be scored with them. Put them back there, or start afresh in another output_dir."
                )
            trainer.loop_internals.load_from_checkpoint(folder)
            which = f", with the weights of {folder}"
        elif identity.adapter not in (None, self._named.adapter):
            raise UserError(
                "The run's reference includes the adapter that it started from, and more pairs must be scored with it. "
                "Set lora_path or model_name_or_path to that adapter, unchanged, or start afresh in another output_dir."
            )
        elif self._named.adapter:
            which = ", with the starting adapter" if identity.adapter else ", without the adapter"
        notice(f"Scoring {len(rows)} rows of pairs with the reference model{which}.")
        with nullcontext() if identity.adapter or folder else lora.disabled(self._model):
            return trainer.score_samples(rows)


def _rows_to_train(trainer: Trainer, checkpoint: Path | None) -> np.ndarray:
    """Return the rows of the run's epochs, or the start of the first one's order if `max_steps` ends it early."""
    args, sampler = trainer.args, trainer.loop_internals.get_train_sampler()
    rows = np.arange(len(trainer.train_dataset))  # A mixture may have other rows for each epoch.
    if args.max_steps <= 0:
        return rows[: sampler.size * math.ceil(args.num_train_epochs)]
    state = TrainerState()
    if checkpoint:
        with suppress(OSError, ValueError, TypeError):  # The Trainer reports a damaged checkpoint.
            state = TrainerState.load_from_json(checkpoint / TRAINER_STATE_NAME)
    # The steps before a resume may have had a larger global batch.
    ahead = max(0, state.consumed_samples - state.global_step * sampler.batching.global_size)
    count = ahead + args.max_steps * sampler.batching.global_size
    if count > sampler.rows or (state.epoch or 0) >= 1:
        rows_left = (args.max_steps - state.global_step) * sampler.batching.global_size
        epochs = math.ceil(state.epoch or 0) + max(rows_left, 0) // max(sampler.rows, 1)
        return rows[: sampler.size * (epochs + 1)]
    return np.array(next(iter(GlobalBatchSampler(sampler.size, Batching(count), sampler.seed))))


def _adapter_digest(adapter: Adapter) -> str:
    checksum = hashlib.sha256(repr(float(adapter.config.scale)).encode())
    for name in sorted(adapter.tensors):
        checksum.update(name.encode() + adapter.tensors[name].tobytes())
    return checksum.hexdigest()
