"""A checkpoint in this project's format."""

import dataclasses
import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from paddletrainer.arguments import TrainingArguments
from paddletrainer.checkpoint import callbacks as callback_state
from paddletrainer.checkpoint import names, values
from paddletrainer.checkpoint.manifest import Manifest
from paddletrainer.checkpoint.optimizers import OptimizerState
from paddletrainer.checkpoint.pieces import StoredTensors
from paddletrainer.checkpoint.sources.base import ModelFolder
from paddletrainer.distributed import rng, topology
from paddletrainer.distributed.group import Group
from paddletrainer.distributed.layout import Layout
from paddletrainer.engine import Engine
from paddletrainer.io.json_file import read_json
from paddletrainer.state import TRAINER_STATE_NAME, Means, Position, Progress, Totals, TrainerState


class OwnCheckpoint(ModelFolder):
    holds_run = True

    def __init__(self, folder: Path, args: TrainingArguments, weights_only: bool = False) -> None:
        super().__init__(folder, args, weights_only)
        self._manifest = Manifest.read(folder, names.is_needed_to_load if weights_only else names.is_needed_to_resume)
        self._parts: dict[str, StoredTensors] = {}

    def verify(self, world: Group) -> None:
        self._manifest.verify(rank=world.rank, ranks=world.size)

    def weights(self, model: Any) -> StoredTensors:
        return self._part(names.WEIGHTS)

    def tensor_split(self) -> tuple[int, list[str]]:
        if not self._manifest.is_intact(names.RUN):  # The weights alone can be loaded without it.
            return topology.current().tensor.size, []
        run = read_json(self.folder / names.RUN)
        return Layout(**run["layout"]).tensor, run.get("rank_ordered", [])

    def masters(self, model: Any) -> StoredTensors:
        files = [name for name in self._manifest.files if names.is_rank_file(name, names.OPTIMIZER)]
        if self.weights_only and not all(map(self._manifest.is_intact, files)):  # `verify` has skipped them.
            return StoredTensors()
        return self._part(names.OPTIMIZER).under(names.MASTER)

    def outside_model(self) -> StoredTensors:
        return self._part(names.STATE).under(names.OUTSIDE_MODEL)

    def progress(self) -> Progress:
        run = self._run
        state = TrainerState.load_from_json(self.folder / TRAINER_STATE_NAME)
        return Progress(state, Position(**run["position"]), _totals(run["since_log"]), _totals(run["whole_run"]))

    def settings(self) -> dict[str, Any]:
        return self._run["settings"]

    def optimizer_state(self, model: Any) -> OptimizerState | None:
        if (record := self._run["optimizer"]) is None:
            return None
        slots = self._part(names.OPTIMIZER).under(names.SLOT).by_prefix()
        layout, by_rank = Layout(**self._run["layout"]), self._run.get("optimizer_by_rank", [])
        here = topology.current()
        own = self._rank_state(here.world.rank).get("optimizer", {}) if by_rank and layout == here.layout else {}
        own = values.decode(own, self._part(names.STATE))
        record = record | {
            "extras": own.get("extras", record["extras"]),
            "edited_rates": self._run.get("edited_rates", {}),
        }
        return OptimizerState(slots, **record, layout=layout, by_rank=by_rank, own_slots=own.get("slots", {}))

    def restore_callbacks(self, engine: Engine, callbacks: Iterable[Any]) -> None:
        own = self._rank_state(self._same_rank(engine) or 0)
        stored = (own if "callbacks" in own else self._rank_state(0))["callbacks"]
        arrays = self._part(names.STATE)
        callback_state.restore(engine, callbacks, values.decode(stored, arrays), arrays.under(names.CALLBACK))

    def random_state(self, engine: Engine) -> rng.RandomState | None:
        rank = self._same_rank(engine)
        if (stored := self._rank_state(rank or 0).get("random")) is None:
            return None
        state = rng.RandomState.from_dict(stored)
        if rank is not None:
            return state
        # The stored generators fit no rank of this layout. New seeds follow from the position, so no masks recur.
        place = self._run["position"]
        rng.set_seed(int(np.random.SeedSequence([self.args.seed, place["epoch"], place["rows"]]).generate_state(1)[0]))
        return dataclasses.replace(state, paddle=rng.capture().paddle)

    @functools.cached_property
    def _run(self) -> dict[str, Any]:
        stored = {key: value for key, value in read_json(self.folder / names.RUN).items() if key != "record"}
        return values.decode(stored, self._part(names.STATE))

    def _part(self, part: str) -> StoredTensors:
        if part not in self._parts:
            self._parts[part] = StoredTensors.open(self._manifest.rank_files(part))
        return self._parts[part]

    def _rank_state(self, rank: int) -> dict[str, Any]:
        return read_json(self.folder / names.rank_file(names.STATE, rank, ".json"))

    def _same_rank(self, engine: Engine) -> int | None:
        """Return this process's rank, if each rank of the stored run read the same rows and held the same layers."""
        is_same = Layout(**self._run["layout"]).rank_roles == engine.topology.layout.rank_roles
        return engine.topology.world.rank if is_same else None


def _totals(stored: dict[str, Any]) -> Totals:
    return dataclasses.replace(Totals(**stored), losses=Means(**stored["losses"]))
