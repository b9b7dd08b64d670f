"""All that one rank puts into a checkpoint. `sources.OwnCheckpoint` reads it back."""

import dataclasses
import json
import zlib
from collections.abc import Iterable
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from paddletrainer import runtime
from paddletrainer.arguments import TrainingArguments
from paddletrainer.checkpoint import callbacks as callback_state
from paddletrainer.checkpoint import names, optimizers, values, weights
from paddletrainer.checkpoint.agreement import together
from paddletrainer.checkpoint.transfer import Collector
from paddletrainer.distributed import rng
from paddletrainer.engine import Engine
from paddletrainer.state import Progress

__all__ = ["Snapshot", "settings_of"]


def settings_of(args: TrainingArguments) -> dict[str, Any]:
    """The settings by which a resumed run tells what has changed."""
    return {
        "global_batch": args.per_device_train_batch_size * args.gradient_accumulation_steps * args.dataset_world_size,
        "order_seed": args.seed if args.dataloader_shuffle else None,
        "max_steps": args.max_steps,
        "num_train_epochs": args.num_train_epochs,
    }


class Snapshot:
    """Taking one is collective. Unless it is a `copy`, it must be written before training goes on."""

    def __init__(
        self, args: TrainingArguments, engine: Engine, progress: Progress, callbacks: Iterable[Any], copy: bool
    ) -> None:
        self._args, self._engine, self._world = args, engine, engine.topology.world
        self._documents: dict[str, Any] = {}
        held = optimizers.held_names(engine)
        with together(self._world), ThreadPoolExecutor(runtime.usable_cores()) as copier:
            self._collect_tensors(callbacks, copier if copy else None)
            if self._world.rank == 0:
                self._documents[names.RUN] = self._run(progress, held)
            states = callback_state.states(callbacks)
            digest = self._digest(states) if self._world.size > 1 else 0
        own = {"random": rng.capture().to_dict()} if args.save_rng_states else {}
        # A rank whose callbacks stand where the first rank's do stores nothing for them.
        if self._world.broadcast_object(digest) != digest or self._world.rank == 0:
            own["callbacks"] = {key: values.encode(state, self._keep, key) for key, state in states.items()}
        self._documents[names.rank_file(names.STATE, self._world.rank, ".json")] = own

    def write(self, folder: Path) -> list[str]:
        """Write this rank's files and return their names. A copy's memory is given back file by file."""
        written = list(self._documents)
        for name, document in self._documents.items():
            (folder / name).write_text(json.dumps(document) + "\n")
        while self._parts:
            part, collector = self._parts.popitem()
            if collector.file.specs:
                written.append(names.rank_file(part, self._world.rank))
                collector.file.write(folder / written[-1])
        return written

    def _collect_tensors(self, callbacks: Iterable[Any], copier: Executor | None) -> None:
        engine = self._engine
        self._parts = parts = {part: Collector(copier) for part in (names.STATE, names.OPTIMIZER, names.WEIGHTS)}
        parts[names.WEIGHTS].add_all("", weights.of_model(engine))
        parts[names.STATE].add_all(names.OUTSIDE_MODEL, weights.outside_model(engine))
        callback_state.collect_weights(engine, callbacks, parts[names.STATE], names.CALLBACK)
        if not self._args.ignore_save_lr_and_optim:
            parts[names.OPTIMIZER].add_all(names.MASTER, engine.stored.masters())
            optimizers.collect_slots(engine, parts[names.OPTIMIZER], names.SLOT)

    def _run(self, progress: Progress, held: list[list[str]]) -> Any:
        keeps_optimizer = self._engine.optimizers.members and not self._args.ignore_save_lr_and_optim
        run = {
            "settings": settings_of(self._args),
            "layout": dataclasses.asdict(self._engine.topology.layout),
            "tied": weights.tied_names(self._engine.model),
            "position": dataclasses.asdict(progress.position),
            "since_log": dataclasses.asdict(progress.since_log),
            "whole_run": dataclasses.asdict(progress.whole_run),
            "optimizer": optimizers.describe(self._engine) | {"parameters": held} if keeps_optimizer else None,
        }
        return values.encode(run, self._keep, "an optimizer or a schedule")

    def _keep(self, array: np.ndarray) -> str:
        file = self._parts[names.STATE].file
        name = f"{names.ARRAY}{self._world.rank}/{len(file.specs)}"
        file.add_whole(name, array)
        return name

    @staticmethod
    def _digest(states: dict[str, Any]) -> int:
        def summary(array: np.ndarray) -> str:
            return f"{array.dtype} {array.shape} {zlib.crc32(array.tobytes())}"

        return zlib.crc32(json.dumps({key: values.encode(each, summary, key) for key, each in states.items()}).encode())
