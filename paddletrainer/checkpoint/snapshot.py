"""Collecting what one rank puts into a checkpoint. `sources.own.OwnCheckpoint` reads it back."""

import dataclasses
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from paddletrainer.arguments import TrainingArguments
from paddletrainer.backend import devices
from paddletrainer.checkpoint import callbacks as callback_state
from paddletrainer.checkpoint import names, optimizers, transfer, values
from paddletrainer.checkpoint.agreement import together
from paddletrainer.checkpoint.background import Copier, Copy, StateWriter
from paddletrainer.checkpoint.foreign import fused
from paddletrainer.distributed import restarts, rng
from paddletrainer.engine import Engine
from paddletrainer.engine.checks import warn_of_unsaved_weights
from paddletrainer.engine.rates import RateEdits
from paddletrainer.state import TRAINER_STATE_NAME, Progress


def settings_of(args: TrainingArguments) -> dict[str, Any]:
    """Return the settings by which a resumed run detects what has changed."""
    return {
        "global_batch": args.per_device_train_batch_size * args.gradient_accumulation_steps * args.dataset_world_size,
        "order_seed": args.seed if args.dataloader_shuffle else None,
        "max_steps": args.max_steps,
        "num_train_epochs": args.num_train_epochs,
    }


class Snapshot:
    """One rank's state. Every rank must build one. Without a `copier`, it must be written before training continues."""

    def __init__(
        self,
        args: TrainingArguments,
        engine: Engine,
        progress: Progress,
        callbacks: Iterable[Any],
        copier: Copier | None,
        state_writer: StateWriter,
    ) -> None:
        self._args, self._engine, self._world = args, engine, engine.topology.world
        self._documents: dict[str, Any] = {}
        self._write_state: Callable[[Path], None] | None = None
        self._keeps_optimizer = bool(engine.optimizers.members) and not args.ignore_save_lr_and_optim
        warn_of_unsaved_weights(engine.model, engine.topology)  # A callback may have unfrozen some.
        held = optimizers.held_names(engine)
        differing, own_optimizer = optimizers.collect_by_rank(engine) if self._keeps_optimizer else ([], {})
        rates, self._rank_ordered = optimizers.edited_rates(engine), list(fused.rank_ordered(engine))
        with together(self._world), copier.copying() if copier else nullcontext() as copy:
            self._parts = _collect_tensors(args, engine, callbacks, copy)
            if self._world.rank == 0:
                self._documents[names.RUN] = self._run(progress, held, differing, rates)
                self._write_state = state_writer.capture(progress.state)
            states = callback_state.states(callbacks)
            digests = {key: values.digest(each, key) for key, each in states.items()} if self._world.size > 1 else {}
        own = {"random": rng.capture().to_dict()} if args.save_rng_states else {}
        if own_optimizer:
            own["optimizer"] = values.encode(own_optimizer, self._keep, "an optimizer")
        # A rank stores the state of its callbacks only if that differs from the first rank's.
        if self._world.broadcast_object(digests) != digests or self._world.rank == 0:
            own["callbacks"] = {key: values.encode(state, self._keep, key) for key, state in states.items()}
        self._documents[names.rank_file(names.STATE, self._world.rank, ".json")] = own

    def write(self, folder: Path) -> Iterator[str]:
        """Write this rank's files, yielding each name once its file is complete, so that the disk can start on it."""
        for name, document in self._documents.items():
            (folder / name).write_text(json.dumps(document) + "\n")
            yield name
        if self._write_state:
            self._write_state(folder / TRAINER_STATE_NAME)
            yield TRAINER_STATE_NAME
        for part, collector in self._parts.items():
            if collector.file.specs:
                name = names.rank_file(part, self._world.rank)
                collector.file.write(folder / name)
                yield name

    def _run(self, progress: Progress, held: list[list[str]], differing: list[str], rates: RateEdits) -> Any:
        run = {
            "settings": settings_of(self._args),
            "layout": dataclasses.asdict(self._engine.topology.layout),
            "tied": transfer.tied_names(self._engine.model),
            "position": dataclasses.asdict(progress.position),
            "since_log": dataclasses.asdict(progress.since_log),
            "whole_run": dataclasses.asdict(progress.whole_run),
            "optimizer": optimizers.describe(self._engine) | {"parameters": held} if self._keeps_optimizer else None,
            "optimizer_by_rank": differing,
            "edited_rates": rates,
        }
        encoded = values.encode(run, self._keep, "an optimizer or a schedule")
        attempt = {"attempt": own._asdict()} if (own := restarts.current_attempt()) else {}
        by_rank = {"rank_ordered": self._rank_ordered} if self._rank_ordered else {}
        return encoded | {"record": self._args.run_record or {}} | attempt | by_rank

    def _keep(self, array: np.ndarray) -> str:
        file = self._parts[names.STATE].file
        name = f"{names.ARRAY}{self._world.rank}/{len(file.specs)}"
        file.add_whole(name, array)
        return name


def copied_bytes(args: TrainingArguments, engine: Engine) -> list[int]:
    """Return the size of each host tensor that a snapshot would copy now, except for those of callbacks."""
    sizes: list[int] = []

    def measure(array: np.ndarray) -> np.ndarray:
        sizes.append(array.nbytes)
        return array

    if not devices.has_own_memory(args.device):
        _collect_tensors(args, engine, (), measure)
    return sizes


def _collect_tensors(
    args: TrainingArguments, engine: Engine, callbacks: Iterable[Any], copy: Copy | None
) -> dict[str, transfer.Collector]:
    parts = {part: transfer.Collector(copy) for part in (names.WEIGHTS, names.OPTIMIZER, names.STATE)}
    parts[names.WEIGHTS].add_all("", transfer.model_weights(engine))
    parts[names.STATE].add_all(names.OUTSIDE_MODEL, transfer.weights_outside_model(engine))
    callback_state.collect_weights(engine, callbacks, parts[names.STATE], names.CALLBACK)
    if not args.ignore_save_lr_and_optim:
        parts[names.OPTIMIZER].add_all(names.MASTER, engine.stored.masters())
        optimizers.collect_slots(engine, parts[names.OPTIMIZER], names.SLOT)
    return parts
