import io
import sys

import pytest

from paddletrainer import cli
from paddletrainer.arguments import TrainingArguments, planning
from paddletrainer.callbacks.progress import PrinterCallback, ProgressCallback
from paddletrainer.errors import UserError
from paddletrainer.state import TrainerControl, TrainerState
from tests.toys import Line, build, line_rows


class Terminal(io.StringIO):
    def isatty(self):
        return True


def show_run(callback, is_first=True, **settings):
    with planning(1):
        args = TrainingArguments("o", **settings)
    state = TrainerState(global_step=2, max_steps=4, is_world_process_zero=is_first)
    event = args, state, TrainerControl()
    callback.on_train_begin(*event)
    for state.global_step in (3, 4):
        callback.on_step_end(*event)
        callback.on_log(*event, logs={"loss": 1 / state.global_step, "train_tokens_per_second": 12345.6})
    for _ in range(2):
        callback.on_prediction_step(*event, eval_dataloader=iter([]))
    callback.on_log(*event, logs={"eval_loss": 0.5})
    callback.on_train_end(*event)
    for _ in range(2):
        callback.on_prediction_step(*event, eval_dataloader=[1, 2])


def on_terminal(monkeypatch, callback, **settings):
    screen = Terminal()
    monkeypatch.setattr(sys, "stdout", screen)
    monkeypatch.setattr(sys, "stderr", screen)
    show_run(callback, **settings)
    # What stays visible of each line, after every carriage return.
    return [text for line in screen.getvalue().split("\n") if (text := line.rpartition("\r")[2].strip())]


@pytest.mark.parametrize("display", [ProgressCallback, PrinterCallback])
def test_plain_lines_without_a_terminal(display, capsys):
    show_run(display())
    out, err = capsys.readouterr()
    assert [line.partition(", time_left: ")[0] for line in out.splitlines()] == [
        "loss: 0.333333, train_tokens_per_second: 12345.6",
        "loss: 0.25, train_tokens_per_second: 12345.6",
        "eval_loss: 0.5",
    ]
    assert "time_left: 00:00" in out and "\r" not in out and not err


def test_one_bar_on_a_terminal(monkeypatch):
    callback = ProgressCallback()
    evaluation, bar = on_terminal(monkeypatch, callback)
    assert evaluation == "eval_loss: 0.5"
    assert bar.startswith("training 100%") and bar.endswith("4/4, 00:00 left, loss 0.2500, 12,346 tokens/s")
    assert callback.training_bar is callback.prediction_bar is None


def test_an_error_ends_the_bar_and_stands_below_it(monkeypatch):
    class Failing(ProgressCallback):
        def on_log(self, *event, **keywords):
            raise UserError("Mend it.")

    screen = Terminal()
    monkeypatch.setattr(sys, "stderr", screen)
    assert cli.run(lambda _: show_run(Failing()), []) == 1
    bar, error, end = screen.getvalue().split("\n")
    assert ("3/4" in bar, error, end) == (True, "error: Mend it.", "")


def test_a_scripts_traceback_starts_below_the_bar(monkeypatch, tmp_path):
    screen = Terminal()
    monkeypatch.setattr(sys, "stderr", screen)
    trainer = build(tmp_path, Line(), line_rows(2), disable_tqdm=False)
    trainer.compute_loss = lambda *_: 1 / 0
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    assert "%|" in screen.getvalue().splitlines()[-1] and screen.getvalue().endswith("\n")


def test_logs_with_timers_are_printed_above_the_bar(monkeypatch):
    assert len(on_terminal(monkeypatch, ProgressCallback(), skip_profile_timer=False)) == 4


@pytest.mark.parametrize("display", [ProgressCallback, PrinterCallback])
def test_other_processes_are_silent(display, monkeypatch):
    assert on_terminal(monkeypatch, display(), is_first=False) == []
