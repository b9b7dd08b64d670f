"""Reading the logs of a run into curves."""

import json
import os
import re
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from paddletrainer.callbacks.trackers import METRICS_NAME
from paddletrainer.errors import UserError
from paddletrainer.state import TRAINER_STATE_NAME

_LONGEST_LINE = 1 << 24
_TIMER = "time/"
# What DPO and reward models log in training. It is drawn also if the run does not evaluate.
_PREFERENCES = re.compile(r"rewards/.+|accuracy|margin")
_COSTS = re.compile(r"_runtime$|_(samples|steps)_per_second$|_mem_")
TRAINING = "training"


class Curve(NamedTuple):
    steps: np.ndarray
    values: np.ndarray


@dataclass
class Run:
    name: str
    curves: dict[str, Curve]

    @property
    def evaluation_losses(self) -> list[str]:
        """`eval_loss`, or one key for each of several evaluation sets."""
        if "eval_loss" in self.curves:
            return ["eval_loss"]
        keys = [key for key in self.curves if key.startswith("eval_") and key.endswith("_loss")]
        # A set has a runtime, which a part of its loss, such as eval_a_sft_loss, has not.
        return [key for key in keys if key.removesuffix("loss") + "runtime" in self.curves] or keys

    @property
    def scores(self) -> list[str]:
        """The keys of all evaluations and tests, without their speeds and memory."""
        return [key for key in self.curves if key.startswith(("eval_", "test_")) and not _COSTS.search(key)]

    @property
    def metrics(self) -> dict[str, dict[str, Curve]]:
        """The curves of each metric beside the loss, by `training` or by the key of their evaluation set's loss."""
        sets = sorted(self.evaluation_losses, key=len, reverse=True)
        metrics: dict[str, dict[str, Curve]] = {key: {} for key in self.curves if _PREFERENCES.fullmatch(key)}
        for key in self.scores:
            if key.startswith("eval_") and key not in sets:
                loss = next((loss for loss in sets if key.startswith(loss.removesuffix("loss"))), "eval_loss")
                metrics.setdefault(key.removeprefix(loss.removesuffix("loss")), {})[loss] = self.curves[key]
        # The perplexity of the first updates is so large that it would flatten the rest.
        for name in metrics.keys() & self.curves.keys() - {"ppl"}:
            metrics[name][TRAINING] = self.curves[name]
        return metrics

    @property
    def phase_times(self) -> dict[str, float]:
        """The mean milliseconds of each phase of an update."""
        timers = {key: curve for key, curve in self.curves.items() if key.startswith(_TIMER)}
        return {key.removeprefix(_TIMER): float(curve.values.mean()) for key, curve in timers.items()}


def read_runs(paths: Sequence[Path]) -> list[Run]:
    files = list(dict.fromkeys(_log_file(path.expanduser()) for path in paths))
    return [Run(name, _curves(file)) for name, file in zip(_names(files), files, strict=True)]


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else "\N{REPLACEMENT CHARACTER}" for character in text)


def _log_file(path: Path) -> Path:
    for candidate in (path, path / METRICS_NAME, path / TRAINER_STATE_NAME):
        if candidate.is_file():
            return Path(os.path.abspath(candidate))
    cause = f"holds neither {METRICS_NAME} nor {TRAINER_STATE_NAME}" if path.exists() else "does not exist"
    raise UserError(f"{path} {cause}. Name the output_dir of a run.")


def _names(files: Sequence[Path]) -> list[str]:
    """Return the shortest ends of the paths that tell the runs apart."""
    folders = [file.parent if file.name in (METRICS_NAME, TRAINER_STATE_NAME) else file for file in files]
    paths = folders if len(set(folders)) == len(files) else files
    length = 1
    while len({path.parts[-length:] for path in paths}) < len(paths):
        length += 1
    return [printable(str(Path(*path.parts[-length:]))) for path in paths]


def _curves(file: Path) -> dict[str, Curve]:
    try:
        curves = _collect(_history(file) if file.name == TRAINER_STATE_NAME else _lines(file))
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UserError(f"{file} does not decode as UTF-8, so it is not a log as a run wrote it.") from None
    if not any(key == "loss" or (key.startswith("eval_") and key.endswith("_loss")) for key in curves):
        raise UserError(f"{file} has no loss to draw. A run logs one every logging_steps updates.")
    return curves


def _collect(entries: Iterable[dict[str, Any]]) -> dict[str, Curve]:
    """Build the curves. The final summary is used only if the run was too short to log anything else."""
    points: dict[str, array[float]] = defaultdict(lambda: array("d"))
    means: dict[str, array[float]] = defaultdict(lambda: array("d"))
    for entry in entries:
        step: Any = entry.get("global_step", entry.get("step"))
        is_summary = "train_loss" in entry and "loss" not in entry
        series, entry = (means, entry | {"loss": entry["train_loss"]}) if is_summary else (points, entry)
        for key, value in entry.items():
            if _is_number(step) and _is_number(value):
                series[printable(key)].extend((step, value))
    return {key: Curve(*np.asarray(pairs).reshape(-1, 2).T) for key, pairs in (means | points).items()}


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e300  # This is false for NaN too.


def _lines(file: Path) -> Iterator[dict[str, Any]]:
    with file.open(encoding="utf-8-sig") as stream:
        for number, line in enumerate(iter(lambda: stream.readline(_LONGEST_LINE), ""), start=1):
            entry = _parsed(line)
            is_being_written = not line.endswith("\n") and len(line) < _LONGEST_LINE
            if isinstance(entry, dict):
                yield entry
            elif line.strip() and not is_being_written:
                raise UserError(f"{file}, line {number}: this is not a log, which is one JSON object on a line.")


def _history(file: Path) -> list[dict[str, Any]]:
    state = _parsed(file.read_text(encoding="utf-8-sig"))
    history = state.get("log_history") if isinstance(state, dict) else None
    if not isinstance(history, list) or not all(isinstance(entry, dict) for entry in history):
        raise UserError(f"{file} is not a trainer's state: JSON whose log_history is a list of logs.")
    return history


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None
