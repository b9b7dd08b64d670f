"""A folder that holds a model."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from paddletrainer.arguments import TrainingArguments
from paddletrainer.checkpoint import folders, paddlenlp_files
from paddletrainer.checkpoint.foreign import adapters
from paddletrainer.checkpoint.optimizers import OptimizerState
from paddletrainer.checkpoint.pieces import StoredTensors
from paddletrainer.checkpoint.transfer import tied_names
from paddletrainer.distributed.group import Group
from paddletrainer.distributed.rng import RandomState
from paddletrainer.engine import Engine
from paddletrainer.errors import UserError
from paddletrainer.io.tensor_maps import LazyTensors, open_tensors
from paddletrainer.state import Progress
from paddletrainer.training.protocols import BuiltInModel, offers


class ModelFolder:
    """Holds only weights, as `save_model` writes them. Subclasses also hold a run, and override the other methods."""

    holds_run = False

    def __init__(self, folder: Path, args: TrainingArguments, weights_only: bool = False) -> None:
        """With `weights_only`, the rest of a checkpoint is not verified."""
        self.folder, self.args, self.weights_only = folder, args, weights_only

    @property
    def continues_run(self) -> bool:
        """Whether the stored run is resumed. Otherwise a new run starts with its weights."""
        return self.holds_run and not self.args.ignore_load_lr_and_optim

    def verify(self, world: Group) -> None:
        """Do this rank's share of the verification."""

    def weights(self, model: Any) -> StoredTensors:
        if offers(model, BuiltInModel):
            return StoredTensors.of(model.read_pretrained(self.folder))
        return StoredTensors.of(untied(open_tensors(self.weights_file())[0], model))

    def weights_file(self) -> Path:
        if path := paddlenlp_files.weights_file(self.folder):
            return path
        if (self.folder / "model_state").is_dir():
            raise UserError(
                f"{self.folder} is a flex checkpoint of PaddleFormers, which cannot be resumed here. Load it there, "
                "call save_model, and start a new run from that model."
            )
        newest = folders.newest_first(self.folder)[:1]
        cure = f"Did you mean {newest[0]}?" if newest else "Give a checkpoint's folder, or one that save_model wrote."
        raise UserError(
            f"{self.folder} holds no weights, such as model_state.pdparams or lora_model_state.pdparams. {cure}"
        )

    def tensor_split(self) -> tuple[int, list[str]]:
        """Return the tensor degree of the stored weights, and the fused ones whose order depends on it."""
        return 1, []

    def masters(self, model: Any) -> StoredTensors:
        return StoredTensors()

    def outside_model(self) -> StoredTensors:
        """Return the weights that are not in the model's state dict, such as the criterion's."""
        return StoredTensors()

    def progress(self) -> Progress:
        return Progress()

    def settings(self) -> dict[str, Any]:
        """Return those values of `snapshot.settings_of` that are known."""
        return {}

    def optimizer_state(self, model: Any) -> OptimizerState | None:
        return None

    def restore_callbacks(self, engine: Engine, callbacks: Iterable[Any]) -> None:
        """Hand each callback its state."""

    def random_state(self, engine: Engine) -> RandomState | None:
        return None


def untied(tensors: Mapping[str, np.ndarray], model: Any) -> Mapping[str, np.ndarray]:
    """Return each tied tensor once, under its first name in the model, whichever of its names were stored.

    The tensors of an adapter's own file get the names that they have in its wrapper.
    """
    names = tied_names(model) | adapters.names_in_file(model)
    places = {names.get(name, name): name for name in tensors}
    return LazyTensors(places, lambda name: tensors[places[name]])
