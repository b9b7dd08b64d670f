"""Each tracker against its real library, on local files, with networking and telemetry off."""

import json
import os
import random
import signal
import socket
import struct
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from paddletrainer.arguments import TrainingArguments, planning
from paddletrainer.arguments.secrets import holds_secret
from paddletrainer.callbacks.base import TrainerCallback
from paddletrainer.callbacks.handler import CallbackHandler
from paddletrainer.callbacks.trackers import (
    INTEGRATION_TO_CALLBACK,
    TensorBoardCallback,
    VisualDLCallback,
    reporting_callbacks,
    rewrite_logs,
)
from paddletrainer.errors import UserError
from paddletrainer.io.interrupts import handling_stop_signals
from paddletrainer.state import TrainerControl, TrainerState

KEY = "0123456789abcdef0123456789abcdef01234567"
OFFLINE = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_SILENT": "true",
    "WANDB_CONSOLE": "off",
    "WANDB_X_DISABLE_STATS": "true",
    "WANDB_X_DISABLE_MACHINE_INFO": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "SWANLAB_MODE": "offline",
    "SWANLAB_PROBE_HARDWARE": "false",
    "SWANLAB_PROBE_REQUIREMENTS": "false",
    "SWANLAB_PROBE_MONITOR": "false",
    "DO_NOT_TRACK": "true",
}


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_", "SWANLAB_"))]:
        monkeypatch.delenv(name)
    folders = {f"WANDB_{kind}_DIR": str(tmp_path / "home") for kind in ("CACHE", "CONFIG", "DATA")}
    for name, value in (OFFLINE | folders).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train.py", "--wandb_api_key", KEY])


class Run:
    """Fires the events of a run in which step s has a loss of s + offset."""

    def __init__(self, checkpoint=None, offset=0.0, extra=(), **settings):
        with planning(1):
            self.args = TrainingArguments("out", wandb_api_key=KEY, **settings)
        self.handler = CallbackHandler([*reporting_callbacks(self.args), *extra], None, None, None, None)
        self.state, self.offset = TrainerState(), offset
        if checkpoint:
            self.state.global_step, self.state.log_history, stored = json.loads(checkpoint)
            for callback, state in zip(self.handler.callbacks, stored, strict=True):
                callback.load_state_dict(state)

    def fire(self, event, **keywords):
        getattr(self.handler, event)(self.args, self.state, TrainerControl(), **keywords)

    def log(self, **logs):
        self.state.log_history.append({"global_step": self.state.global_step, **logs})
        self.fire("on_log", logs=logs)

    def train_to(self, last):
        while self.state.global_step < last:
            self.state.global_step += 1
            self.log(loss=self.state.global_step + self.offset, note="text")

    def checkpoint(self):
        stored = [callback.state_dict() for callback in self.handler.callbacks]
        return json.dumps([self.state.global_step, self.state.log_history, stored])


def interrupt_and_resume(tracker, caplog, between=lambda: None):
    """Step 3 is logged twice: as 3.0 by the run that is then lost, and as 3.5 by the one that resumes from step 2."""
    first = Run(report_to=tracker)
    first.fire("on_train_begin")
    first.train_to(2)
    checkpoint = first.checkpoint()
    first.train_to(3)
    first.fire("on_train_end")
    between()
    second = Run(checkpoint, offset=0.5, report_to=tracker)
    second.fire("on_train_begin")
    second.train_to(4)
    second.fire("on_train_end")
    second.log(eval_loss=np.float32(0.25))
    between()
    assert not [record.message for record in caplog.records if record.name == "paddletrainer"]
    assert not [path for path in Path().rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]


CURVE = [(1, 1.0), (2, 2.0), (3, 3.5), (4, 4.5)]
CURVE_WITH_LOST_STEP = sorted([*CURVE, (3, 3.0)])


def lines(path="out/metrics.jsonl"):
    return [json.loads(line, parse_constant=pytest.fail) for line in Path(path).read_text().splitlines()]


def test_metrics_file_continues_its_curve(caplog):
    interrupt_and_resume("none", caplog)
    assert [(line["global_step"], line["loss"]) for line in lines()[:-1]] == CURVE
    assert lines()[-1] == {"global_step": 4, "eval_loss": 0.25}


def test_a_fresh_run_starts_a_fresh_file_with_its_first_evaluation():
    Run().log(eval_loss=9.0)
    run = Run(metrics_output_path="ranks")
    run.log(eval_loss=float("nan"), eval_matrix=np.eye(1))
    run.state = TrainerState()
    run.fire("on_train_begin")
    run.train_to(1)
    expected = [
        {"global_step": 0, "eval_loss": None, "eval_matrix": [[1.0]]},
        {"global_step": 1, "loss": 1.0, "note": "text"},
    ]
    assert lines() == lines("ranks/metrics_rank0.json") == expected


def test_only_the_first_process_writes():
    run = Run()
    run.state.is_world_process_zero = False
    run.fire("on_train_begin")
    run.train_to(1)
    assert not Path("out").exists()


@pytest.mark.slow
def test_tensorboard(caplog):
    pytest.importorskip("tensorboardX")
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    interrupt_and_resume("tensorboard", caplog)
    events = reader.EventAccumulator("out/runs").Reload()
    assert [(event.step, event.value) for event in events.Scalars("train/loss")] == CURVE
    assert [(event.step, event.value) for event in events.Scalars("eval/loss")] == [(4, 0.25)]


@pytest.mark.slow
def test_visualdl(caplog):
    visualdl = pytest.importorskip("visualdl")
    interrupt_and_resume("visualdl", caplog)
    (file,) = Path("out/runs").iterdir()
    reader = visualdl.LogReader(file_path=str(file))
    assert [(point.id, point.value) for point in reader.get_data("scalar", "train/loss")] == CURVE
    assert [(point.id, point.value) for point in reader.get_data("scalar", "eval/loss")] == [(4, 0.25)]


def wandb_history(file):
    """A run's file is LevelDB's log format. These are small enough to lie in its first block, unsplit."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, position = file.read_bytes(), 7
    assert len(content) < 1 << 15
    while position < len(content):
        _, length, _ = struct.unpack_from("<IHB", content, position)
        record = Record.FromString(content[position + 7 : position + 7 + length])
        position += 7 + length
        if record.HasField("history"):
            yield {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}


@pytest.mark.slow
def test_wandb(caplog):
    wandb = pytest.importorskip("wandb")

    def finish():
        wandb.finish()
        time.sleep(1)  # older versions name a run's folder by the second, and would overwrite the first part

    try:
        interrupt_and_resume("wandb", caplog, between=finish)
    finally:
        wandb.teardown()
    files = sorted(Path("out/runs/wandb").glob("offline-run-*/*.wandb"))
    assert len({file.name for file in files}) == 1, "both parts belong to one run"
    rows = [row for file in files for row in wandb_history(file)]
    losses = [(row["train/global_step"], row["train/loss"]) for row in rows if "train/loss" in row]
    assert sorted(losses) == CURVE_WITH_LOST_STEP
    assert (rows[-1]["train/global_step"], rows[-1]["eval/loss"]) == (4, 0.25)


@pytest.mark.slow
def test_mlflow(caplog):
    mlflow = pytest.importorskip("mlflow")
    interrupt_and_resume("mlflow", caplog)
    client = mlflow.MlflowClient(f"sqlite:///{Path('out/runs/mlflow.db').resolve()}")
    (run,) = client.search_runs([client.get_experiment_by_name("paddletrainer").experiment_id])
    history = client.get_metric_history(run.info.run_id, "train/loss")
    assert sorted((metric.step, metric.value) for metric in history) == CURVE_WITH_LOST_STEP
    assert (run.data.metrics["eval/loss"], run.data.params["seed"], run.info.status) == (0.25, "42", "FINISHED")
    assert {path.name for path in Path().iterdir()} <= {"out", "home"}


@pytest.fixture
def swanlab(monkeypatch):
    """The library, in a process that can open no connection and look up no name."""
    attempts = []

    def refuse(*arguments, **keywords):
        attempts.append(arguments)
        raise OSError("tests use no network")

    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    yield (module := pytest.importorskip("swanlab"))
    if module.has_run():
        module.finish()
    assert not attempts


def swanlab_records(folder, kind):
    from swanlab.proto.swanlab.record.v1.record_pb2 import Record
    from swanlab.sdk.internal.core_python.store import DataStoreReader

    records = []
    for file in sorted(Path(folder).glob("run-*/*.swanlab")):
        reader = DataStoreReader()
        reader.open(file)
        records += [getattr(record, kind) for record in map(Record.FromString, reader) if record.HasField(kind)]
        reader.close()
    return records


@pytest.mark.slow
def test_swanlab(swanlab, caplog, monkeypatch):
    monkeypatch.setattr("swanlab.sdk.internal.probe_python.environment.runtime._get_command_linux", lambda: KEY)
    interrupt_and_resume("swanlab", caplog, between=swanlab.finish)
    first, second = swanlab_records("out/runs", "start")
    assert first.id == second.id and first.project == "paddletrainer"
    points = [(each.key, each.step, each.value.number) for each in swanlab_records("out/runs", "scalar")]
    assert sorted(point[1:] for point in points if point[0] == "train/loss") == CURVE_WITH_LOST_STEP
    assert ("eval/loss", 4, 0.25) in points
    assert "seed:" in next(Path("out/runs").rglob("config.yaml")).read_text()
    assert {path.name for path in Path().iterdir()} <= {"out", "home"}


@pytest.mark.slow
def test_swanlab_follows_its_variables_and_leaves_ctrl_c_to_the_trainer(swanlab, monkeypatch):
    for name, value in {"PROJ_NAME": "mine", "EXP_NAME": "first", "LOG_DIR": "elsewhere"}.items():
        monkeypatch.setenv(f"SWANLAB_{name}", value)
    signals = []
    with handling_stop_signals(signals.append):
        Run(report_to="swanlab").fire("on_train_begin")
        signal.raise_signal(signal.SIGINT)
    assert signals == [signal.SIGINT] and swanlab.has_run()
    swanlab.finish()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert [(start.project, start.name) for start in swanlab_records("elsewhere", "start")] == [("mine", "first")]


@pytest.mark.slow
def test_swanlab_logs_to_the_scripts_own_run(swanlab):
    own = swanlab.init(log_dir="own")
    Run(report_to="swanlab").log(eval_f1=0.5)
    assert swanlab.get_run() is own
    swanlab.finish()
    assert [(each.key, each.value.number) for each in swanlab_records("own", "scalar")] == [("eval/f1", 0.5)]


def test_a_missing_or_unknown_tracker_is_an_error_before_training(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(UserError, match=r'(?s)pip install "paddletrainer\[wandb\]".*Did you mean tensorboard'):
        Run(report_to=["wandb", "tensorbord"])
    with pytest.raises(UserError, match="wandb is not installed"):
        INTEGRATION_TO_CALLBACK["wandb"]()
    with planning(1):
        assert "wandb" not in TrainingArguments("o", report_to="all").report_to


def test_a_failing_tracker_neither_ends_nor_changes_the_run(monkeypatch, caplog):
    calls = []

    class Failing(TrainerCallback):
        def on_log(self, args, state, control, **kwargs):
            calls.append(random.random())
            raise ConnectionError(f"refused the key {KEY}")

    monkeypatch.setitem(INTEGRATION_TO_CALLBACK, "mine", Failing)
    run, before = Run(report_to="mine"), random.getstate()
    run.fire("on_train_begin")
    run.train_to(5)
    assert (len(calls), len(lines()), random.getstate()) == (3, 5, before)
    assert [record.levelname for record in caplog.records] == ["WARNING", "INFO"]
    assert "Failing failed: ConnectionError" in caplog.text and KEY not in caplog.text


@pytest.mark.parametrize(
    ("tracker", "attribute"), [(VisualDLCallback, "vdl_writer"), (TensorBoardCallback, "tb_writer")]
)
def test_a_script_may_bring_its_own_writer(tracker, attribute):
    class Writer(list):
        def add_scalar(self, tag, value, step):
            self.append((tag, value, step))

        def close(self):
            self.append("closed")

    writer = Writer()
    Run(extra=[tracker(**{attribute: writer})]).log(eval_f1=0.5)
    assert writer == [("eval/f1", 0.5, 0), "closed"]


@pytest.mark.parametrize(
    ("words", "is_secret"),
    [("--api-key k", True), ("--hf-token=k", True), ("--hf_token k", True), ("--pad-token x --max-tokens 3", False)],
)
def test_which_command_lines_wandb_must_not_record(words, is_secret):
    assert holds_secret(["train.py", *words.split()]) == is_secret


def test_rewrite_logs():
    assert rewrite_logs({"eval_a_b": 1, "test_c": 2, "loss": 3}) == {"eval/a_b": 1, "test/c": 2, "train/loss": 3}


@pytest.mark.slow
def test_the_trainers_checkpoint_carries_the_curves_over():
    visualdl = pytest.importorskip("visualdl")
    import paddle

    from paddletrainer import Trainer

    def train(checkpoint):
        args = TrainingArguments("out", max_steps=4, logging_steps=1, save_steps=2, report_to="visualdl")
        rows = [{"input": np.float32([row]), "labels": np.float32([1])} for row in range(16)]
        trainer = Trainer(paddle.nn.Linear(1, 1), paddle.nn.MSELoss(), args, train_dataset=rows)
        trainer.train(checkpoint)
        return [(log["global_step"], log["loss"]) for log in trainer.state.log_history if "loss" in log]

    curve = train(None)
    assert train("out/checkpoint-2") == curve and len(curve) == 4
    assert [(line["global_step"], line["loss"]) for line in lines() if "loss" in line] == curve
    (file,) = Path("out/runs").iterdir()
    points = visualdl.LogReader(file_path=str(file)).get_data("scalar", "train/loss")
    np.testing.assert_allclose([(point.id, point.value) for point in points], curve, rtol=1e-6)
