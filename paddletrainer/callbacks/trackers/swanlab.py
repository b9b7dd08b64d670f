"""SwanLab."""

import os
import signal
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

from paddletrainer.arguments import TrainingArguments
from paddletrainer.arguments.secrets import holds_secret
from paddletrainer.callbacks.trackers.base import Tracker, scalars
from paddletrainer.state import TrainerState


class SwanLabCallback(Tracker):
    """Logs to the run that the script has started, or else to its own. The `SWANLAB_*` variables apply.

    The run stays open for the evaluations that follow training, until the next one starts or the process ends.
    """

    name = "swanlab"
    _last_started: ClassVar[Any] = None

    def __init__(self) -> None:
        super().__init__()
        self._run: Any = None
        self._run_id: str | None = None

    def state_dict(self) -> dict[str, Any]:
        return {"run_id": self._run_id}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._run_id = state["run_id"]

    def _begin(self, args: TrainingArguments, state: TrainerState) -> None:
        self._open(args)

    def _write(self, args: TrainingArguments, step: int, logs: Mapping[str, Any]) -> None:
        self._open(args).log(scalars(logs), step=step)

    def _open(self, args: TrainingArguments) -> Any:
        import swanlab

        active = swanlab.get_run() if swanlab.has_run() else None
        is_scripts_run = active is not None and active is not SwanLabCallback._last_started
        if active is not None and active is self._run and (is_scripts_run or active.id == self._run_id):
            return active
        self._run = active if is_scripts_run else self._start(args)
        self._run_id = self._run.id
        self._run.config.update(args.to_sanitized_dict())
        return self._run

    def _start(self, args: TrainingArguments) -> Any:
        import swanlab

        users = swanlab.Settings()
        has_own_folder = "log_dir" in users.model_fields_set or "SWANLAB_LOGDIR" in os.environ
        folder = Path(users.log_dir if has_own_folder else args.logging_dir)
        folder.mkdir(parents=True, exist_ok=True)
        with _interrupt_handler_kept():
            SwanLabCallback._last_started = swanlab.init(
                reinit=True,
                project=users.project.name or "paddletrainer",
                name=users.experiment.name or args.run_name,
                log_dir=str(folder),
                id=self._run_id,
                resume="allow" if self._run_id else None,
                # A run's metadata holds the command line.
                settings=swanlab.Settings(probe={"runtime": False}) if holds_secret(sys.argv) else None,
            )
        return SwanLabCallback._last_started


@contextmanager
def _interrupt_handler_kept() -> Iterator[None]:
    """SwanLab installs a handler of Ctrl-C that ends its run, although the Trainer then goes on to save and log.

    SwanLab also puts back the handler that it found when the run finishes. So it must find Python's own, and not the
    Trainer's, which has no effect after training.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, earlier or signal.SIG_DFL)
