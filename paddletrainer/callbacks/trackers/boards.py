"""TensorBoard and VisualDL, which both read event files in `logging_dir`."""

import io
import time
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout, suppress
from operator import attrgetter
from pathlib import Path
from typing import Any, ClassVar

from paddletrainer.arguments import TrainingArguments
from paddletrainer.callbacks.trackers.base import Tracker, scalars
from paddletrainer.monitoring.messages import warn_of_unwritten
from paddletrainer.state import TrainerState

_FLUSH_SECONDS = 5


class _Board(Tracker):
    """Writes through the writer in `_attribute`. Subclasses written for PaddleNLP read and set it by that name."""

    _attribute: ClassVar[str]
    #: Where the library's writer keeps the object that writes its file.
    _record_writer: ClassVar[str]

    def _init_summary_writer(self, args: TrainingArguments, log_dir: str | None = None) -> None:
        raise NotImplementedError

    def _writer(self, args: TrainingArguments) -> Any:
        if getattr(self, self._attribute) is None:
            self._init_summary_writer(args)
        writer = getattr(self, self._attribute)
        self._guard_file(writer)
        return writer

    def _guard_file(self, writer: Any) -> None:
        """Keep a full disk from ending the library's writer thread, whose queue would then block training."""
        with suppress(AttributeError):  # A script's own writer may be of any kind.
            file = attrgetter(self._record_writer)(writer)
            if "write" not in vars(file):
                for name in ("write", "flush", "close"):
                    setattr(file, name, _only_warning(getattr(file, name), f"The {self.name} log"))

    def _begin(self, args: TrainingArguments, state: TrainerState) -> None:
        self._writer(args).add_text("args", args.to_json_string(), state.global_step)

    def _write(self, args: TrainingArguments, step: int, logs: Mapping[str, Any]) -> None:
        writer = self._writer(args)
        for tag, value in scalars(logs).items():
            writer.add_scalar(tag, value, step)
        if hasattr(writer, "flush"):  # A script's own writer may lack it.
            writer.flush()

    def _end(self) -> None:
        writer = getattr(self, self._attribute)
        setattr(self, self._attribute, None)
        if writer is not None:
            writer.close()


class TensorBoardCallback(_Board):
    """Writes with `tb_writer`, or else with a tensorboardX writer of its own."""

    name, _attribute = "tensorboard", "tb_writer"
    _record_writer = "file_writer.event_writer._ev_writer._py_recordio_writer"
    _first_step: int | None = None

    def __init__(self, tb_writer: Any = None) -> None:
        super().__init__(needs_package=tb_writer is None)
        self.tb_writer = tb_writer

    def _init_summary_writer(self, args: TrainingArguments, log_dir: str | None = None) -> None:
        from tensorboardX import SummaryWriter
        from tensorboardX.proto.event_pb2 import Event, SessionLog

        # Without the suffix, a file made within the same second would replace the one before.
        self.tb_writer = SummaryWriter(
            log_dir or args.logging_dir, flush_secs=_FLUSH_SECONDS, filename_suffix=f".{time.time_ns()}"
        )
        self._guard_file(self.tb_writer)
        with suppress(AttributeError):  # The library's `flush` does not wait for its queue, so events bypass that.
            events = self.tb_writer.file_writer.event_writer
            events.add_event = events._ev_writer.write_event
        # This hides the steps that an interrupted run had logged beyond its checkpoint. The library's `purge_step`
        # does the same, but it writes before the file can be guarded.
        if self._first_step is not None:
            start = Event(step=self._first_step, session_log=SessionLog(status=SessionLog.START))
            self.tb_writer.file_writer.add_event(start)

    def _begin(self, args: TrainingArguments, state: TrainerState) -> None:
        self._first_step = state.global_step + 1
        try:
            super()._begin(args, state)
        finally:
            self._first_step = None


class VisualDLCallback(_Board):
    """Writes with `vdl_writer`, or else with a `visualdl.LogWriter` of its own."""

    name, _attribute = "visualdl", "vdl_writer"
    _record_writer = "_file_writer._async_writer._record_writer"

    def __init__(self, vdl_writer: Any = None) -> None:
        super().__init__(needs_package=vdl_writer is None)
        self.vdl_writer = vdl_writer
        # VisualDL shows only the newest file of a folder, so a run keeps to one file.
        self._file_number = time.time_ns()

    def state_dict(self) -> dict[str, Any]:
        return {"file_number": str(self._file_number)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._file_number = int(state["file_number"])

    @property
    def _file_name(self) -> str:
        return f"vdlrecords.{self._file_number}.log"

    def _init_summary_writer(self, args: TrainingArguments, log_dir: str | None = None) -> None:
        from visualdl import LogWriter

        folder = log_dir or args.logging_dir
        with redirect_stdout(io.StringIO()):  # VisualDL prints that it appends to the file.
            self.vdl_writer = LogWriter(folder, file_name=self._file_name, flush_secs=_FLUSH_SECONDS)

    def _begin(self, args: TrainingArguments, state: TrainerState) -> None:
        # The format cannot take back the steps beyond a checkpoint, so the curve is written again up to there.
        if self.vdl_writer is None and state.global_step > 0:
            Path(args.logging_dir, self._file_name).unlink(missing_ok=True)
            for entry in state.log_history:
                self._write(args, entry.get("global_step", 0), entry)
        super()._begin(args, state)


def _only_warning(method: Callable[..., Any], what: str) -> Callable[..., None]:
    def call(*data: Any) -> None:
        try:
            method(*data)
        except OSError as error:
            warn_of_unwritten(what, error)

    return call
