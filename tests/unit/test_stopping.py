"""Signals at each moment of a run, outputs that cannot be written, and loader workers that hang or die."""

import multiprocessing
import os
import signal
import sys
import time

import numpy as np
import pytest

from paddletrainer import EarlyStoppingCallback, Trainer, UserError, default_data_collator
from paddletrainer.checkpoint import signals
from paddletrainer.data.loading import workers
from tests import toys, tuning_runs
from tests.resuming import assert_same_run, build, run, steps_in, warnings_of


def terminate(*_):
    signal.raise_signal(signal.SIGTERM)


def signal_at(event, step):
    return toys.on(**{event: lambda given: terminate() if given.state.global_step == step else None})


def run_until_stopped(folder, **settings):
    trainer = build(folder, **settings)
    with pytest.raises(SystemExit, match="143"):
        trainer.train()
    return trainer


def noisy(rows):
    batch = default_data_collator(rows)
    return {**batch, "x": batch["x"] + np.random.rand()}


@pytest.mark.parametrize(
    ("strategy", "event", "step"),
    [
        ("steps", "step_end", 4),
        ("steps", "prediction_step", 4),
        ("steps", "evaluate", 4),
        ("steps", "save", 4),
        ("steps", "log", 5),
        ("steps", "prediction_step", 12),
        ("epoch", "prediction_step", 8),
        ("epoch", "epoch_end", 8),
        ("epoch", "prediction_step", 12),
    ],
)
@pytest.mark.slow
def test_a_signal_at_any_event_saves_that_step_and_the_resumed_run_is_the_same(tmp_path, strategy, event, step):
    settings = {"evaluation_strategy": strategy, "save_strategy": strategy, "eval_steps": 4, "save_steps": 4}
    settings |= {"max_steps": 12, "eval_dataset": toys.points(6), "load_best_model_at_end": True}
    settings |= {"data_collator": noisy, "per_device_eval_batch_size": 2}
    batches = []
    counter = toys.on(prediction_step=lambda given: batches.append(given.state.global_step))
    run_until_stopped(tmp_path / "a", callbacks=[signal_at(event, step), counter], **settings)
    assert steps_in(tmp_path / "a")[-1] == step
    assert batches.count(step) == {"prediction_step": 1, "evaluate": 3, "save": 3}.get(event, 0)
    resumed, whole = run(tmp_path / "a", True, **settings), run(tmp_path / "b", **settings)
    assert toys.logged(resumed, "eval_loss") == toys.logged(whole, "eval_loss")
    assert_same_run(resumed, whole)


def test_an_evaluation_of_several_sets_is_repeated_whole_and_counted_once(tmp_path):
    settings = {"evaluation_strategy": "steps", "eval_steps": 2, "save_steps": 2, "learning_rate": 0.0}
    settings |= {"eval_dataset": {"a": toys.points(2), "b": toys.points(2)}, "metric_for_best_model": "eval_a_loss"}
    run_until_stopped(tmp_path, callbacks=[EarlyStoppingCallback(2), signal_at("evaluate", 4)], **settings)
    resumed = run(tmp_path, True, callbacks=[EarlyStoppingCallback(2)], **settings)
    assert [log["global_step"] for log in resumed.state.log_history if "eval_a_loss" in log] == [2, 4, 6]


def test_a_callbacks_own_evaluation_does_not_cost_the_checkpoint(tmp_path):
    trainer = build(tmp_path, save_steps=0, eval_dataset=toys.points(2), callbacks=[signal_at("step_end", 2)])
    trainer.add_callback(toys.on(step_end=lambda _: trainer.evaluate()))
    with pytest.raises(SystemExit):
        trainer.train()
    assert steps_in(tmp_path) == [2]


def test_a_signal_before_the_first_update_saves_nothing(tmp_path):
    assert run_until_stopped(tmp_path, callbacks=[signal_at("train_begin", 0)]).state.global_step == 0
    assert steps_in(tmp_path) == []


@pytest.mark.parametrize("method", ["_load_from_checkpoint", "save_model", "evaluate"])
def test_a_signal_after_training_leaves_the_final_model(tmp_path, monkeypatch, caplog, method):
    original = getattr(Trainer, method)

    def signalled(trainer, *args, **keywords):
        if trainer.loop_internals.has_finished:
            terminate()
        return original(trainer, *args, **keywords)

    monkeypatch.setattr(Trainer, method, signalled)
    best = {"evaluation_strategy": "steps", "save_strategy": "steps", "eval_steps": 2, "save_steps": 2}
    with pytest.raises(SystemExit, match="143"):
        tuning_runs.run("finetune", tuning_runs.workspace(tmp_path), do_eval=True, load_best_model_at_end=True, **best)
    assert (tmp_path / "out" / "model.safetensors").exists()
    assert "train_loss" in tuning_runs.results(tmp_path / "out")
    assert not (tmp_path / "out" / "eval_results.json").exists()
    assert "The final model is in" in caplog.text


def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    return writer


def lost_terminal():
    controller, terminal = os.openpty()
    os.close(controller)
    return terminal


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize("broken", [closed_pipe, lost_terminal, lambda: "/dev/full"])
def test_a_broken_terminal_costs_no_checkpoint_and_warns_once(tmp_path, monkeypatch, caplog, broken):
    printing = toys.on(step_begin=lambda _: [print("mine", file=file, flush=True) for file in (sys.stdout, sys.stderr)])
    # Closing the streams flushes them, as Python does at exit.
    with open(broken(), "w") as out, open(broken(), "w") as err, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", out)
        patch.setattr(sys, "stderr", err)
        run_until_stopped(tmp_path, save_steps=0, callbacks=[printing, signal_at("step_end", 3)])
    assert steps_in(tmp_path) == [3]
    assert len(warnings_of(caplog)) == 1


def test_logs_and_results_that_cannot_be_written_warn_once_each(tmp_path, caplog):
    names = ["metrics.jsonl", "train_results.json", "trainer_state.json"]
    for name in names:
        (tmp_path / "out" / name).mkdir(parents=True)
    (tmp_path / "out" / "all_results.json").write_text("{")
    out = tuning_runs.run("finetune", tuning_runs.workspace(tmp_path), max_steps=4, do_eval=True)
    assert {"train_loss", "eval_loss"} <= tuning_runs.results(out).keys()
    assert [sum(name in text for text in warnings_of(caplog)) for name in [*names, "all_results.json"]] == [1] * 4
    assert [path.name for path in out.glob(".*") if path.name != ".lock"] == []


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize(("tracker", "package"), [("tensorboard", "tensorboardX"), ("visualdl", "visualdl")])
def test_a_full_disk_under_a_trackers_thread_does_not_block_training(tmp_path, caplog, tracker, package):
    pytest.importorskip(package)

    def fill_disk(event):
        for descriptor in os.listdir("/proc/self/fd") if event.state.global_step == 1 else ():
            if os.path.realpath(f"/proc/self/fd/{descriptor}").startswith(str(tmp_path / "runs")):
                with open("/dev/full", "w") as full:
                    os.dup2(full.fileno(), int(descriptor))
        for file in (tmp_path / "runs").rglob("vdlrecords.*"):  # VisualDL opens its file for each write.
            file.unlink()
            file.symlink_to("/dev/full")

    trainer = run(tmp_path, report_to=tracker, save_steps=0, callbacks=[toys.on(step_end=fill_disk)])
    assert trainer.state.global_step == 24
    assert ["No space left" in text for text in warnings_of(caplog)] == [True]


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(signals, "STUCK_SECONDS", 0.3)
    monkeypatch.setattr(workers, "_EXIT_SECONDS", 0.3)


@pytest.mark.slow
@pytest.mark.parametrize(("worker_count", "step"), [(0, 3), (1, 3), (0, 8)])
def test_a_signal_while_the_loader_is_stuck_saves_the_last_update(tmp_path, impatient, worker_count, step):
    trainer_process, calls, is_waiting = os.getpid(), [], multiprocessing.Event()

    def stuck(rows):
        calls.append(batch := noisy(rows))
        if len(calls) > step:
            is_waiting.wait()
            time.sleep(0.2)
            os.kill(trainer_process, signal.SIGTERM)
            time.sleep(1000)
        return batch

    settings = {"max_steps": 10, "save_steps": 0, "dataloader_num_workers": worker_count}
    announcing = toys.on(log=lambda event: event.state.global_step == step and is_waiting.set())
    others = set(multiprocessing.active_children())  # The ranks of earlier tests may still be there.
    run_until_stopped(tmp_path / "a", data_collator=stuck, callbacks=[announcing], **settings)
    assert (steps_in(tmp_path / "a"), set(multiprocessing.active_children()) - others) == ([step], set())
    settings["data_collator"] = noisy
    assert_same_run(run(tmp_path / "a", True, **settings), run(tmp_path / "b", **settings))


@pytest.mark.slow
def test_a_worker_that_is_killed_while_it_sends_is_named():
    results = workers.map_in_workers(lambda job: bytes(1 << 24) if job else os.getpid(), range(2), 1)
    worker = next(results)
    time.sleep(0.3)
    os.kill(worker, signal.SIGKILL)
    with pytest.raises(UserError, match=f"process {worker}.*signal 9.*out of memory"):
        next(results)


@pytest.mark.slow
def test_a_stuck_worker_does_not_hide_the_death_of_another(impatient):
    others = set(multiprocessing.active_children())
    with pytest.raises(UserError, match="status 7"):
        next(workers.map_in_workers(lambda job: os._exit(7) if job else time.sleep(1000), range(2), 2))
    assert set(multiprocessing.active_children()) <= others


@pytest.mark.slow
def test_an_exception_that_cannot_be_pickled_is_still_shown():
    class LocalError(Exception):
        pass

    def fail(_):
        raise LocalError("row five")

    with pytest.raises(RuntimeError, match="LocalError: row five"):
        next(workers.map_in_workers(fail, range(1), 1))
