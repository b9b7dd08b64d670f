"""Checkpoints: writing them safely, finding them, and loading them on any layout."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import paddle

__all__ = ["Checkpoints", "get_last_checkpoint"]


def get_last_checkpoint(folder: str | os.PathLike[str]) -> str | None:
    found = [path for path in Path(folder).glob("checkpoint-*") if path.name.removeprefix("checkpoint-").isdecimal()]
    return str(max(found, key=lambda path: int(path.name.removeprefix("checkpoint-")))) if found else None


class Checkpoints:
    """Saves the weights of one process. It cannot resume yet."""

    def __init__(self, args: Any) -> None:
        self._args = args
        Path(args.output_dir).mkdir(parents=True, exist_ok=True)

    def training(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def poll(self, state: Any, control: Any) -> None:
        """Nothing interrupts a run yet."""

    def wait(self) -> None:
        """Nothing is written in the background yet."""

    def find(self, resume_from_checkpoint: Any) -> Path | None:
        if resume_from_checkpoint:
            raise NotImplementedError("Resuming is not built yet.")
        return None

    @contextlib.contextmanager
    def saving(self, engine: Any, progress: Any, callbacks: Any) -> Iterator[Path]:
        yield Path(self._args.output_dir, f"checkpoint-{progress.state.global_step}")

    def save_model(self, folder: Path, engine: Any, tokenizer: Any, state_dict: Any) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        if hasattr(engine.model, "save_pretrained"):
            engine.model.save_pretrained(folder)
        else:
            paddle.save(state_dict or engine.model.state_dict(), str(folder / "model_state.pdparams"))
        if tokenizer is not None:
            tokenizer.save_pretrained(str(folder))
        (folder / "training_args.json").write_text(self._args.to_json_string(), encoding="utf-8")
