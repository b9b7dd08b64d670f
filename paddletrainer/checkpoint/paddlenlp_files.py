"""The files of PaddleNLP's checkpoints, classic and unified."""

from collections.abc import Iterable
from pathlib import Path

from paddletrainer.checkpoint import names
from paddletrainer.errors import UserError
from paddletrainer.state import TRAINER_STATE_NAME

SCHEDULE, SCALER = "scheduler.pdparams", "scaler.pdparams"
MASTERS = "master_weights.safetensors.index.json"
_WEIGHTS = (
    "peft_model.safetensors.index.json",
    *names.FOREIGN_ADAPTER_WEIGHTS,
    names.INDEX,
    "model.safetensors",
    "model_state.pdparams.index.json",
    names.PLAIN_WEIGHTS,
)
_OPTIMIZERS = ("optimizer.safetensors.index.json", "optimizer.pdopt")


def is_run(folder: Path) -> bool:
    """Return whether PaddleNLP has stored a run here. Our own `output_dir` has a state and weights too."""
    return (folder / TRAINER_STATE_NAME).is_file() and not (folder / names.ARGUMENTS).exists()


def is_complete(folder: Path) -> bool:
    """Return whether the save ended. PaddleNLP writes weights, state, RNG state, any optimizer, then its schedule."""
    if not is_run(folder) or not any(folder.glob("*model*")):
        return False
    has_optimizer, has_schedule = any(folder.glob("optimizer*")), (folder / SCHEDULE).is_file()
    return has_optimizer == has_schedule and (has_schedule or any(folder.glob("rng_state*")))


def is_model_file(name: str) -> bool:
    return "model" in name and any(suffix in name for suffix in (".safetensors", ".pdparams"))


def is_state_file(name: str) -> bool:
    """Return whether a resume reads the file, besides the weights."""
    return name.startswith(("optimizer", "master_weights")) or name in (SCHEDULE, SCALER, TRAINER_STATE_NAME)


def weights_file(folder: Path) -> Path | None:
    return _first(folder, _WEIGHTS, "*model_state.*.pdparams")


def optimizer_file(folder: Path) -> Path | None:
    return _first(folder, _OPTIMIZERS, "optimizer.*.*")


def was_one_process(folder: Path) -> bool:
    return not any(folder.glob("rng_state_*")) and not (folder / "saved_signal_1").exists()


def _first(folder: Path, whole: Iterable[str], by_rank: str) -> Path | None:
    found = next((folder / name for name in whole if (folder / name).is_file()), None)
    if found is None and (split := sorted(folder.glob(by_rank))):
        raise UserError(
            f"{folder} is a checkpoint that PaddleNLP has split by rank ({split[0].name}), which only PaddleNLP can "
            "join. To convert it, resume it there on its own layout with unified_checkpoint=true and without "
            "ignore_merge_optimizer, and let it save once."
        )
    return found
