"""Weights & Biases."""

import importlib
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from paddletrainer.arguments import TrainingArguments
from paddletrainer.arguments.secrets import holds_secret
from paddletrainer.callbacks.trackers.base import Tracker, scalars
from paddletrainer.state import TrainerState

_STEP = "train/global_step"


class WandbCallback(Tracker):
    """Logs to the run that the script has started, or else to its own. The `WANDB_*` variables apply.

    The run stays open for the evaluations that follow training, until the next one starts or the process ends.
    """

    name = "wandb"
    _last_started: ClassVar[Any] = None

    def __init__(self) -> None:
        super().__init__()
        self._run: Any = None
        self._run_id: str | None = None
        self._trial_name: str | None = None

    # Subclasses written for PaddleNLP read these two.
    @property
    def _initialized(self) -> bool:
        return self._run is not None

    @property
    def _wandb(self) -> Any:
        return importlib.import_module("wandb")

    def state_dict(self) -> dict[str, Any]:
        return {"run_id": self._run_id}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._run_id = state["run_id"]

    def _begin(self, args: TrainingArguments, state: TrainerState) -> None:
        self._trial_name = state.trial_name
        self._open(args)

    def _write(self, args: TrainingArguments, step: int, logs: Mapping[str, Any]) -> None:
        # The step is a metric, since the run's own step counter cannot go back to a checkpoint.
        self._open(args).log(scalars(logs) | {_STEP: step})

    def _open(self, args: TrainingArguments) -> Any:
        import wandb

        active = wandb.run
        is_scripts_run = active is not None and active is not WandbCallback._last_started
        if active is not None and active is self._run and (is_scripts_run or active.id == self._run_id):
            return active
        self._run = active if is_scripts_run else self._start(args)
        self._run_id = self._run.id
        self._run.config.update(args.to_sanitized_dict(), allow_val_change=True)
        self._run.define_metric(_STEP)
        self._run.define_metric("*", step_metric=_STEP)
        return self._run

    def _start(self, args: TrainingArguments) -> Any:
        import wandb

        wandb.finish()
        folder = Path(os.environ.get("WANDB_DIR") or args.logging_dir)
        folder.mkdir(parents=True, exist_ok=True)
        # Given as a setting, the key is not stored, as `wandb.login` would store it.
        settings: dict[str, Any] = {"api_key": args.wandb_api_key} if args.wandb_api_key else {}
        if args.wandb_http_proxy:
            settings |= {"http_proxy": args.wandb_http_proxy, "https_proxy": args.wandb_http_proxy}
        if holds_secret(sys.argv):  # a run's metadata holds the command line
            settings["x_disable_meta"] = True
        WandbCallback._last_started = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "paddletrainer"),
            name=os.environ.get("WANDB_NAME") or self._trial_name or args.run_name,
            group=args.run_name if self._trial_name else None,
            dir=folder,
            id=self._run_id,
            resume="allow" if self._run_id else None,
            settings=wandb.Settings(**settings),
        )
        return WandbCallback._last_started
