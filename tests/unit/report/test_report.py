import json
import re
import sys
from html.parser import HTMLParser

import pytest

from paddletrainer.errors import UserError
from paddletrainer.report import main
from paddletrainer.report.runs import read_runs

TIMES = {"time/read-data": 10, "time/forward-backward": 70, "time/optimizer-step": 20}


def logs(steps, **extra):
    training = {"learning_rate": 1e-4, "grad_norm": 2.0, "train_tokens_per_second": 1500.0, **extra}
    entries = [{"global_step": step, "loss": 8 / step, **training} for step in range(1, steps + 1)]
    return [*entries, {"global_step": steps, "eval_a_loss": 0.75, "eval_b_loss": None, "note": "text"}]


def write_run(folder, entries, ending=""):
    folder.mkdir(parents=True)
    (folder / "metrics.jsonl").write_text("".join(json.dumps(entry) + "\n" for entry in entries) + ending)
    return folder


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.texts.append(data)


@pytest.mark.slow
def test_the_page_is_self_contained_and_names_stay_text(tmp_path):
    pytest.importorskip("matplotlib")
    name, phase = "_<script>$a^$ & 模型", "<img src=x>"
    runs = [write_run(tmp_path / name, logs(4, **TIMES)), write_run(tmp_path / "b", logs(2, **{f"time/{phase}": 5}))]
    main([*map(str, runs), "-o", str(tmp_path / "new" / "report.html")])
    text = (tmp_path / "new" / "report.html").read_text(encoding="utf-8")
    page = Page(text)
    assert "svg" in page.tags and page.tags.isdisjoint({"script", "img", "link"}) and not re.search("https?:", text)
    assert page.texts.count(name) == 3, "in both tables and in the legend"
    titles = {"Loss", "Learning rate", "Gradient norm", "Tokens a second", "Share of an update's time"}
    assert {*titles, phase, "70%", "eval_a_loss"} <= set(page.texts)
    assert "<td>4</td><td>2</td><td>0.75</td><td>1,500</td>" in text


@pytest.mark.slow
def test_the_picture_keeps_the_spike_of_a_long_run(tmp_path):
    image = pytest.importorskip("matplotlib.image")
    from paddletrainer.report.figure import _figure

    entries = [{"global_step": step, "loss": 50.0 if step == 777 else 1.0} for step in range(2000)]
    run = write_run(tmp_path / "run", entries)
    main([str(run), "--output", str(tmp_path / "report.PNG")])
    assert image.imread(tmp_path / "report.PNG").shape[1] > 1000
    losses = _figure(read_runs([run])).axes[0]
    assert losses.get_ylim()[1] >= 50 and len(losses.lines[0].get_xdata()) < 500


@pytest.mark.slow
def test_every_evaluation_metric_and_each_reward_has_a_panel(tmp_path):
    pytest.importorskip("matplotlib")
    from paddletrainer.report.figure import _figure
    from paddletrainer.report.page import _last_scores

    training = [{"global_step": step, "loss": 1, "rewards/chosen": step / 10, "rewards/margins": 0} for step in (1, 2)]
    scores = {"loss": 1, "rewards/chosen": 0.3, "<mine>": 7, "runtime": 2, "steps_per_second": 1}
    evaluation = {f"eval_{name}": value for name, value in scores.items()} | {"global_step": 2, "test_bleu4": 0.5}
    runs = read_runs([write_run(tmp_path / "run", [*training, evaluation])])
    panels = {axes.get_title(): [line.get_xydata().tolist() for line in axes.lines] for axes in _figure(runs).axes}
    assert list(panels)[:5] == ["Loss", "<mine>", "rewards/chosen", "rewards/margins", "Learning rate"]
    assert panels["rewards/chosen"] == [[[1, 0.1], [2, 0.2]], [[2, 0.3]]]
    assert panels["<mine>"][-1] == [[2, 7]]
    assert "<td>eval_&lt;mine&gt;</td><td>7</td>" in _last_scores(runs) and "test_bleu4" in _last_scores(runs)


def test_a_reward_models_metrics_are_drawn_without_an_evaluation(tmp_path):
    figures = {"accuracy": 0.5, "margin": 0.1, "rewards/chosen": 0.2}
    (run,) = read_runs([write_run(tmp_path / "run", logs(2, **figures))])
    assert {name: curves["training"].values[0] for name, curves in run.metrics.items()} == figures


def test_several_evaluation_sets_share_the_panel_of_a_metric(tmp_path):
    entry = {f"eval_{name}_{key}": 1 for name in ("a", "a_b") for key in ("loss", "sft_loss", "runtime")}
    (run,) = read_runs([write_run(tmp_path / "run", [entry | {"global_step": 1}])])
    assert run.evaluation_losses == ["eval_a_loss", "eval_a_b_loss"]
    assert {name: list(curves) for name, curves in run.metrics.items()} == {"sft_loss": run.evaluation_losses}


def test_a_checkpoint_and_a_run_in_progress_give_the_same_curves(tmp_path):
    live = write_run(tmp_path / "a" / "run", logs(4), ending='\n{"global_step": 5, "lo')
    stored = tmp_path / "b" / "run"
    stored.mkdir(parents=True)
    (stored / "trainer_state.json").write_text(json.dumps({"log_history": logs(4)}))
    runs = read_runs([live, stored, live / "metrics.jsonl"])
    assert [run.name for run in runs] == ["a/run", "b/run"]
    for run in runs:
        assert (list(run.curves["loss"].steps), list(run.curves["loss"].values)) == ([1, 2, 3, 4], [8, 4, 8 / 3, 2])
        assert run.evaluation_losses == ["eval_a_loss"]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("other.txt", b"", "holds neither metrics.jsonl nor trainer_state.json"),
        ("metrics.jsonl", b"", "has no loss to draw"),
        ("metrics.jsonl", b'{"global_step": 1, "loss": 1}\nloss: 2\n', "metrics.jsonl, line 2"),
        ("metrics.jsonl", b"\xff\xfe{", "UTF-8"),
        ("trainer_state.json", b"[]", "not a trainer's state"),
    ],
)
def test_a_bad_run_is_named(tmp_path, name, content, words):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=words):
        read_runs([tmp_path])


def test_a_run_shorter_than_logging_steps_shows_its_mean_loss(tmp_path):
    (run,) = read_runs([write_run(tmp_path / "run", [{"global_step": 8, "train_loss": 1.5}])])
    assert list(zip(*run.curves["loss"], strict=True)) == [(8, 1.5)]


def test_the_mean_speed_of_the_whole_run_is_no_point_of_its_curve(tmp_path):
    summary = {"global_step": 2, "train_loss": 6.0, "train_tokens_per_second": 900.0}
    (run,) = read_runs([write_run(tmp_path / "run", [*logs(2), summary])])
    assert list(run.curves["train_tokens_per_second"].values) == [1500, 1500]
    assert list(run.curves["loss"].values) == [8, 4]


def test_bad_options_are_named(monkeypatch):
    with pytest.raises(UserError, match=r"\.html or \.png"):
        main(["run", "-o", "report.pdf"])
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(UserError, match=r"paddletrainer\[plot\]"):
        main(["run"])
