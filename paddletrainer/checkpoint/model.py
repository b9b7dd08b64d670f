"""Saving the whole model atomically, as one process would write it."""

import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import paddle

from paddletrainer.arguments import TrainingArguments
from paddletrainer.backend.tensors import host_tensor
from paddletrainer.checkpoint import names, transfer
from paddletrainer.checkpoint.agreement import together, writing
from paddletrainer.checkpoint.foreign import adapters, fused, saving
from paddletrainer.checkpoint.pieces import StoredTensors
from paddletrainer.engine import Engine
from paddletrainer.engine.checks import warn_of_unsaved_weights
from paddletrainer.errors import UserError
from paddletrainer.io import atomic, pickles
from paddletrainer.io.json_file import write_json
from paddletrainer.io.tensor_file import TensorFile
from paddletrainer.monitoring.messages import warn_once
from paddletrainer.training.protocols import BuiltInModel, SupportsFromPretrained, SupportsSavePretrained, offers


def save_model(folder: Path, engine: Engine, args: TrainingArguments, processors: list[Any], state_dict: Any) -> None:
    """Save the model. Every rank must call it. The parts of a split model are joined through `output_dir`."""
    world = engine.topology.world
    warn_of_unsaved_weights(engine.model, engine.topology)
    adapters.warn_of_loading(engine.model, engine.topology.layout)
    shared = Path(args.output_dir, world.broadcast_object(atomic.shared_draft_name()))
    try:
        write_model = _prepare_model(shared, engine, state_dict)
        with together(world), writing(folder):
            if world.rank == 0:
                with _replacing_model(folder, engine.model, processors) as draft:
                    write_model(draft)
                    write_companions(draft, args, processors)
    finally:
        shutil.rmtree(shared, ignore_errors=True)


def write_companions(folder: Path, args: TrainingArguments, processors: list[Any]) -> None:
    """Write the arguments, and the `processors`, which are the tokenizer and its like."""
    for processor in processors:
        if offers(processor, SupportsSavePretrained):
            processor.save_pretrained(str(folder))
    (folder / names.ARGUMENTS).write_text(args.to_json_string(), encoding="utf-8")


def write_config(folder: Path, model: Any) -> None:
    if offers(model, BuiltInModel):
        model.save_config(str(folder))
    elif offers(getattr(model, "config", None), SupportsSavePretrained):
        with saving.one_process_configs(model):
            model.config.save_pretrained(str(folder))


def write_for_other_libraries(folder: Path, model: Any, files: Iterable[str]) -> None:
    """Let peft or PaddleNLP load a checkpoint as a model. This reads only the ranks' `files`, and calls no Paddle."""
    paths = [folder / name for name in files if name.startswith(f"{names.WEIGHTS}-")]
    if offers(model, BuiltInModel):
        if model.lora_config:  # An adapter is small enough to be stored twice.
            model.save_pretrained(str(folder), state_dict=StoredTensors.open(paths))
    elif offers(model, SupportsFromPretrained) and not (adapters.is_adapter(model) or saving.is_paddleformers(model)):
        stored = StoredTensors.open(paths)
        places = {key: path.name for path in paths for key in TensorFile(path)}
        if places.keys() == stored.keys():  # No tensor is stored in pieces.
            size = sum(spec.nbytes for spec in stored.specs.values())
            write_json(folder / names.INDEX, {"metadata": {"total_size": size}, "weight_map": places})


@contextmanager
def _replacing_model(folder: Path, model: Any, processors: list[Any]) -> Iterator[Path]:
    """Yield a draft whose files reach `folder`. Then remove the earlier model's files that would be read with them."""
    held_model = any((folder / name).is_file() for name in names.CONFIGS)
    with atomic.atomic_folder(folder) as draft:
        yield draft
        written = {path.name for path in draft.iterdir() if path.is_file()}
        blocked = sorted(name for name in written if (folder / name).is_dir())
        for name in blocked:
            (draft / name).rename(draft / f"{name}.new")
    stale = folder / names.GENERATION_CONFIG
    if held_model and offers(model, BuiltInModel) and stale.name not in written and stale.is_file():
        stale.unlink()
    for processor in processors:
        if hasattr(processor, "remove_stale_files"):
            processor.remove_stale_files(folder)
    message = " ".join(f"{folder / name} is a folder, so that file was saved as {name}.new." for name in blocked)
    if blocked == [names.ARGUMENTS]:  # The model loads without this file.
        warn_once(message)
    elif blocked:
        raise UserError(f"{message} Move the folder away and rename the file, so that the model can be loaded.")


def _prepare_model(shared: Path, engine: Engine, state_dict: Any) -> Callable[[Path], object]:
    """Do all ranks' part of saving in the folder `shared`, and return the function by which the first finishes it."""
    model, world, layout = engine.model, engine.topology.world, engine.topology.layout
    # PaddleFormers' own saving would wait for the other ranks, and a prefix would draw dropout masks.
    needs_copies = (world.size > 1 and saving.is_paddleformers(model)) or adapters.is_prefix_model(model)
    if not (layout.splits_model or needs_copies):
        return lambda draft: _write_whole(draft, model, state_dict)
    orders, file_names = fused.rank_ordered(engine), _adapter_file_names(engine)
    adapters.warn_of_order([key for key, name in file_names.items() if name in orders])
    with together(world), writing(shared.parent):
        _write_pieces(shared, engine, state_dict)
    pieces = [shared / names.rank_file(names.WEIGHTS, rank) for rank in range(world.size)]
    return lambda draft: _write_joined(draft, model, pieces, orders, file_names)


def _adapter_file_names(engine: Engine) -> dict[str, str]:
    """Map the names in a foreign adapter's file to the stored ones, for all pipeline stages."""
    if not adapters.is_adapter(engine.model):
        return {}
    live = engine.stored.weights()
    own = {key: live[name].shard.boxes[0].name for key, name in adapters.names_in_file(engine.model).items()}
    return {key: name for each in engine.topology.world.gather_objects(own) for key, name in each.items()}


def _write_pieces(folder: Path, engine: Engine, state_dict: Any) -> None:
    """Write this rank's weights. A user's `state_dict` is local to the rank, so it only selects live tensors."""
    collector = transfer.Collector()
    live = transfer.model_weights(engine)
    collector.add_all("", {name: held for name, held in live.items() if state_dict is None or name in state_dict})
    folder.mkdir(parents=True, exist_ok=True)
    collector.file.write(folder / names.rank_file(names.WEIGHTS, engine.topology.world.rank))


def _write_joined(
    folder: Path, model: Any, pieces: list[Path], orders: Mapping[str, Any], file_names: Mapping[str, str]
) -> None:
    """Join the ranks' files. A model with `save_config` reads one array at a time, and others get a state dict."""
    stored = StoredTensors.open(pieces)
    tied = transfer.tied_names(model)
    if not offers(model, SupportsSavePretrained):
        pickles.write_state_dict(folder / names.PLAIN_WEIGHTS, stored, tied)
    elif offers(model, BuiltInModel):
        model.save_pretrained(str(folder), state_dict=stored)
    else:
        whole = {name: host_tensor(fused.in_order(stored[name], orders.get(name))) for name in stored}
        renamed = {key: whole[name] for key, name in file_names.items() if name in whole}
        saving.save_whole(model, folder, renamed or dict(pickles.with_ties(whole, tied)))


def _write_whole(folder: Path, model: Any, state_dict: Any) -> None:
    if offers(model, SupportsSavePretrained):
        model.save_pretrained(str(folder), **({} if state_dict is None else {"state_dict": state_dict}))
    else:
        paddle.save(model.state_dict() if state_dict is None else state_dict, str(folder / names.PLAIN_WEIGHTS))
