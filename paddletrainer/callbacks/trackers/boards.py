"""TensorBoard and VisualDL, which both read event files in `logging_dir`."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from paddletrainer.arguments import TrainingArguments
from paddletrainer.callbacks.trackers.base import Tracker, scalars
from paddletrainer.state import TrainerState

_FLUSH_SECONDS = 5


class TensorBoardCallback(Tracker):
    """Writes with `tb_writer`, or else with a tensorboardX writer of its own."""

    name = "tensorboard"

    def __init__(self, tb_writer: Any = None) -> None:
        super().__init__()
        self.tb_writer = tb_writer
        self._first_step: int | None = None

    def _init_summary_writer(self, args: TrainingArguments, log_dir: str | None = None) -> None:
        from tensorboardX import SummaryWriter

        # `purge_step` hides the steps that an interrupted run had logged beyond its checkpoint.
        # Without the suffix, a file made within the same second would replace the one before.
        self.tb_writer = SummaryWriter(
            log_dir or args.logging_dir,
            purge_step=self._first_step,
            flush_secs=_FLUSH_SECONDS,
            filename_suffix=f".{time.time_ns()}",
        )

    def _begin(self, args: TrainingArguments, state: TrainerState) -> None:
        self._first_step = state.global_step + 1
        self._writer(args).add_text("args", args.to_json_string(), state.global_step)
        self._first_step = None

    def _write(self, args: TrainingArguments, step: int, logs: Mapping[str, Any]) -> None:
        _add_scalars(self._writer(args), step, logs)

    def _end(self) -> None:
        writer, self.tb_writer = self.tb_writer, None
        if writer is not None:
            writer.close()

    def _writer(self, args: TrainingArguments) -> Any:
        if self.tb_writer is None:
            self._init_summary_writer(args)
        return self.tb_writer


class VisualDLCallback(Tracker):
    """Writes with `vdl_writer`, or else with a `visualdl.LogWriter` of its own."""

    name = "visualdl"

    def __init__(self, vdl_writer: Any = None) -> None:
        super().__init__()
        self.vdl_writer = vdl_writer
        # VisualDL shows only the newest file of a folder, so a run keeps to one file.
        self._file_name = f"vdlrecords.{time.time_ns()}.log"

    def state_dict(self) -> dict[str, Any]:
        return {"file_name": self._file_name}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._file_name = Path(state["file_name"]).name

    def _init_summary_writer(self, args: TrainingArguments, log_dir: str | None = None) -> None:
        from visualdl import LogWriter

        self.vdl_writer = LogWriter(log_dir or args.logging_dir, file_name=self._file_name, flush_secs=_FLUSH_SECONDS)

    def _begin(self, args: TrainingArguments, state: TrainerState) -> None:
        # The format cannot take back the steps beyond a checkpoint, so the curve is written again up to there.
        if self.vdl_writer is None and state.global_step > 0:
            Path(args.logging_dir, self._file_name).unlink(missing_ok=True)
            for entry in state.log_history:
                self._write(args, entry.get("global_step", 0), entry)
        self._writer(args).add_text("args", args.to_json_string(), state.global_step)

    def _write(self, args: TrainingArguments, step: int, logs: Mapping[str, Any]) -> None:
        _add_scalars(self._writer(args), step, logs)

    def _end(self) -> None:
        writer, self.vdl_writer = self.vdl_writer, None
        if writer is not None:
            writer.close()

    def _writer(self, args: TrainingArguments) -> Any:
        if self.vdl_writer is None:
            self._init_summary_writer(args)
        return self.vdl_writer


def _add_scalars(writer: Any, step: int, logs: Mapping[str, Any]) -> None:
    for tag, value in scalars(logs).items():
        writer.add_scalar(tag, value, step)
