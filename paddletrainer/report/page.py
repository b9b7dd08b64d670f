"""The report as one HTML page, which loads nothing and runs nothing."""

from collections.abc import Callable, Sequence
from html import escape
from typing import Any

import numpy as np

from paddletrainer.report.figure import speed_key, svg
from paddletrainer.report.runs import Run

_PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>
body {{ max-width: 72rem; margin: 2rem auto; padding: 0 1rem; font-family: sans-serif; color: #222; background: #fff; }}
table {{ border-collapse: collapse; margin-bottom: 1.5rem; font-variant-numeric: tabular-nums; }}
th, td {{ padding: 0.3rem 0.8rem; border-bottom: 1px solid #ddd; text-align: right; }}
th:first-child, td:first-child {{ text-align: left; overflow-wrap: anywhere; }}
svg {{ width: 100%; height: auto; }}
</style>
</head>
<body>
<h1>Training report</h1>
<table>
{rows}
</table>
{figure}
{scores}
</body>
</html>
"""


def page(runs: Sequence[Run]) -> str:
    speed, speed_title = speed_key(runs)
    evaluations = list(dict.fromkeys(key for run in runs for key in run.evaluation_losses))
    rows = [_row("th", ["Run", "Steps", "Last loss", *(f"Lowest {key}" for key in evaluations), speed_title])]
    for run in runs:
        steps = max(curve.steps.max() for curve in run.curves.values())
        losses = [_cell(run, "loss", _last), *(_cell(run, key, np.min) for key in evaluations)]
        rows.append(_row("td", [run.name, f"{steps:,.0f}", *losses, _cell(run, speed, np.median)]))
    title = escape(", ".join(run.name for run in runs))
    return _PAGE.format(title=title, rows="\n".join(rows), figure=svg(runs), scores=_last_scores(runs))


def _last_scores(runs: Sequence[Run]) -> str:
    keys = sorted({key for run in runs for key in run.scores})
    rows = [_row("td", [key, *(_cell(run, key, _last) for run in runs)]) for key in keys]
    head = _row("th", ["Last evaluation", *(run.name for run in runs)])
    return "\n".join(["<table>", head, *rows, "</table>"]) if rows else ""


def _last(values: np.ndarray) -> Any:
    return values[-1]


def _cell(run: Run, key: str, summary: Callable[[np.ndarray], Any]) -> str:
    if key not in run.curves:
        return ""
    value = summary(run.curves[key].values)
    return f"{value:,.0f}" if value >= 1000 else f"{value:.5g}"


def _row(tag: str, cells: Sequence[str]) -> str:
    return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"
