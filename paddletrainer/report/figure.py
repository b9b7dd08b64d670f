"""Drawing the runs. A run has one colour throughout."""

import io
import itertools
import re
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter, StrMethodFormatter

from paddletrainer.monitoring import messages
from paddletrainer.report.runs import TRAINING, Curve, Run

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_RUN_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#444444", "#8c6d31")
_PHASE_COLOURS = ("#f2cf85", "#bfd3e6", "#c9b6dc", "#b5dcc3", "#eeb4ae", "#d4d4d4")
_MARKERS = "os^Dv"
_CHINESE_FONTS = ("Noto Sans CJK SC", "Noto Sans CJK JP", "Microsoft YaHei", "PingFang SC", "WenQuanYi Zen Hei")
_MOST_POINTS = 400
_MOST_METRICS = 60
_COLUMNS = 3
_DOTS: dict[str, Any] = {"linestyle": "", "markersize": 6, "markerfacecolor": "white", "markeredgewidth": 1.5}
_BESIDE_TITLE = {"loc": "lower right", "bbox_to_anchor": (1, 1), "ncols": 6, "borderaxespad": 0, "handlelength": 1.2}
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a name may hold dollar signs
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "report",
    "font.size": 10,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "axes.titlesize": 11,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#999999",
    "axes.formatter.useoffset": False,
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
}


def png(runs: Sequence[Run]) -> bytes:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        picture = _render(runs, format="png", dpi=130)
    if any("Glyph" in str(warning.message) for warning in caught):
        messages.warn_once("No installed font has all the characters of the names. An .html report shows them.")
    return picture


def svg(runs: Sequence[Run]) -> str:
    """Return an SVG element for an HTML page, without a prologue or namespaces."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Glyph")  # the browser draws the text
        document = _render(runs, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))).decode()
    return re.sub(r' xmlns(:xlink)?="[^"]*"', "", document[document.index("<svg") :], count=2)


def speed_key(runs: Sequence[Run]) -> tuple[str, str]:
    """Return the key and the title of a measure of speed that all runs have logged."""
    if all("train_tokens_per_second" in run.curves for run in runs if "loss" in run.curves):
        return "train_tokens_per_second", "Tokens a second"
    return "interval_samples_per_second", "Rows a second"


def _render(runs: Sequence[Run], **options: Any) -> bytes:
    installed = font_manager.get_font_names()
    fonts = ["DejaVu Sans", *(font for font in _CHINESE_FONTS if font in installed), "sans-serif"]
    output = io.BytesIO()
    with matplotlib.rc_context(_STYLE | {"font.family": fonts}):
        _figure(runs).savefig(output, **options)
    return output.getvalue()


def _figure(runs: Sequence[Run]) -> Figure:
    timed = [run for run in runs if sum(run.phase_times.values()) > 0]
    metrics = _metric_names(runs)
    metric_rows = -(-len(metrics) // _COLUMNS)
    heights = [3.6, *([2.4 * metric_rows] if metrics else []), 2.4, *([0.9 + 0.35 * len(timed)] if timed else [])]
    legend_rows = (len(runs) + 2) // 3
    figure = Figure(figsize=(12, sum(heights) + 0.8 + 0.25 * legend_rows))
    figure.set_layout_engine("constrained", w_pad=0.12, h_pad=0.08)
    subfigures: Any = figure.subfigures(len(heights), height_ratios=heights)
    parts = iter(subfigures)
    markers = dict(zip(dict.fromkeys(key for run in runs for key in run.evaluation_losses), itertools.cycle(_MARKERS)))
    _draw_losses(next(parts).subplots(), runs, markers)
    if metrics:
        part = next(parts)
        for number, name in enumerate(metrics, start=1):
            _draw_metric(part.add_subplot(metric_rows, _COLUMNS, number), runs, name, markers)
    small = [("learning_rate", "Learning rate"), ("grad_norm", "Gradient norm"), speed_key(runs)]
    for axes, (key, title) in zip(next(parts).subplots(1, len(small)), small, strict=True):
        _draw_curves(axes, runs, key, title)
        highest = max((run.curves[key].values.max() for run in runs if key in run.curves), default=0)
        axes.set_ylim(0, 1.08 * highest if highest > 0 else 1)
    if timed:
        _draw_phases(next(parts).subplots(), timed)
    handles = [Line2D([], [], **_line_style(index)) for index in range(len(runs))]
    _legend(figure, handles, [run.name for run in runs], loc="outside upper left", ncols=3)
    return figure


def _metric_names(runs: Sequence[Run]) -> list[str]:
    names = list(dict.fromkeys(name for run in runs for name in sorted(run.metrics)))
    if len(names) > _MOST_METRICS:
        messages.warn_once(
            f"The runs have {len(names)} metrics, and only the first {_MOST_METRICS} are drawn. "
            "The table of an .html report has the last value of each."
        )
    return names[:_MOST_METRICS]


def _line_style(index: int) -> dict[str, Any]:
    repeat, colour = divmod(index, len(_RUN_COLOURS))
    return {"color": _RUN_COLOURS[colour], "linestyle": ("-", "--", ":")[repeat], "linewidth": 1.6}


def _set_up(axes: Axes, title: str, ticks: int) -> None:
    axes.set(title=title, xlabel="step")
    axes.grid(axis="y")
    axes.xaxis.set_major_locator(MaxNLocator(ticks, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.6g}"))


def _draw_curves(axes: Axes, runs: Sequence[Run], key: str, title: str) -> None:
    _set_up(axes, title, ticks=8 if key == "loss" else 4)
    for index, run in enumerate(runs):
        if key in run.curves:
            _draw_curve(axes, run.curves[key], _line_style(index))
    if not axes.lines and key != "loss":
        axes.set(xticks=[], yticks=[], xlabel="")
        axes.text(0.5, 0.5, "not logged", transform=axes.transAxes, ha="center", color="#666666")


def _draw_curve(axes: Axes, curve: Curve, style: dict[str, Any]) -> None:
    """Draw a curve. A long one becomes its local means, in a band that still shows each spike."""
    steps, values = curve
    if len(steps) > _MOST_POINTS:
        starts = np.linspace(0, len(steps), _MOST_POINTS // 2, endpoint=False, dtype=int)
        counts = np.diff(starts, append=len(steps))
        low, high = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
        steps, values = (np.add.reduceat(series, starts) / counts for series in curve)
        axes.fill_between(steps, low, high, color=style["color"], alpha=0.2, linewidth=1)
    axes.plot(steps, values, marker="." if len(steps) < 3 else "", **style)


def _draw_dots(axes: Axes, curve: Curve, colour: str, marker: str) -> None:
    axes.plot(*curve, marker=marker, markevery=-(-len(curve.steps) // _MOST_POINTS), color=colour, **_DOTS)


def _draw_losses(axes: Axes, runs: Sequence[Run], markers: dict[str, str]) -> None:
    _draw_curves(axes, runs, "loss", "Loss")
    for index, run in enumerate(runs):
        for key in run.evaluation_losses:
            _draw_dots(axes, run.curves[key], _line_style(index)["color"], markers[key])
    if markers:
        handles = [Line2D([], [], color="#666666", marker=marker, **_DOTS) for marker in markers.values()]
        _legend(axes, [Line2D([], [], color="#666666"), *handles], [TRAINING, *markers], **_BESIDE_TITLE)


def _draw_metric(axes: Axes, runs: Sequence[Run], name: str, markers: dict[str, str]) -> None:
    """Draw training as a line and evaluations as dots, as for the loss. A faint line joins dots that stand alone."""
    _set_up(axes, _shortened(name, 32), ticks=4)
    for index, run in enumerate(runs):
        style, curves = _line_style(index), run.metrics.get(name, {})
        if training := curves.pop(TRAINING, None):
            _draw_curve(axes, training, style)
        for loss, curve in curves.items():
            if not training:
                # The final evaluation repeats the last step, perhaps with the best model's weights.
                steps, firsts = np.unique(curve.steps, return_index=True)
                axes.plot(steps, curve.values[firsts], alpha=0.35, **style)
            _draw_dots(axes, curve, style["color"], markers.get(loss, _MARKERS[0]))


def _draw_phases(axes: Axes, runs: Sequence[Run]) -> None:
    # Sorted, so that a phase has the same colour in each report: a resumed run's logs have their keys in another order.
    phases = sorted({phase for run in runs for phase in run.phase_times})
    times = np.array([[run.phase_times.get(phase, 0.0) for phase in phases] for run in runs])
    shares = times / times.sum(axis=1, keepdims=True)
    handles = []
    for column, colour in zip(range(len(phases)), itertools.cycle(_PHASE_COLOURS)):
        widths, lefts = shares[:, column], shares[:, :column].sum(axis=1)
        bars = axes.barh(range(len(runs)), widths, left=lefts, height=0.7, color=colour, edgecolor="white")
        axes.bar_label(bars, [f"{width:.0%}" if width >= 0.03 else "" for width in widths], label_type="center")
        handles.append(bars)
    labels = [f"{_shortened(run.name)} ({total:,.0f} ms)" for run, total in zip(runs, times.sum(axis=1), strict=True)]
    axes.set_yticks(range(len(runs)), labels)
    axes.set(title="Share of an update's time", xlim=(0, 1), ylim=(len(runs) - 0.5, -0.5))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    _legend(axes, handles, phases, **_BESIDE_TITLE)


def _legend(owner: Any, handles: Sequence[Any], labels: Sequence[str], **options: Any) -> None:
    """Add a legend. The labels are set afterwards, since matplotlib leaves out one that starts with an underscore."""
    legend = owner.legend(handles, ["label"] * len(handles), **options)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(_shortened(label))


def _shortened(name: str, limit: int = 40) -> str:
    return name if len(name) <= limit else f"{name[: limit // 2 - 1]}\N{HORIZONTAL ELLIPSIS}{name[-limit // 2 :]}"
