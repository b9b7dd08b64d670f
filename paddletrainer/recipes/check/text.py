"""The result of a check, as text."""

import shlex
from collections.abc import Iterator
from typing import Any

from paddletrainer.recipes.check.layouts import COMFORTABLE

_LAYOUTS_SHOWN = 10
_ESTIMATED = "an estimate for H100s, not a measurement"
_RECOMPUTED_PARTS = {"full": "", "full_attn": " of attention", "core_attn": " of the attention kernel"}


def as_text(summary: dict[str, Any]) -> str:
    steps = summary["steps"] if summary["layout"] else None
    facts = {
        "model": summary["model"] and _model_line(summary),
        "processes": summary["processes"],
        "machines": summary["machines"],
        "layout": summary["layout"],
        "global batch": summary["layout"] and f"{summary['global_batch']:,} rows",
        "steps": None if steps is None else "about " * summary["steps_are_estimated"] + f"{steps:,}",
        "update time": (time := summary["estimated_seconds"]) and f"{_seconds(time)} ({_ESTIMATED})",
        "inert fields": ", ".join(summary["inert"]) or "none",
    }
    problems = summary["problems"]
    sections = {
        "Data": summary["data"],
        "Memory per rank": list(_memory_lines(summary)),
        f"Layouts that fit in {as_size(summary['device_memory'] or 0)}": list(_layout_lines(summary)),
        "Changes with which it would fit": list(_remedy_lines(summary)),
        "Warnings": [f"- {warning}" for warning in summary["warnings"]],
        f"{len(problems)} problem{'s' * (len(problems) > 1)}": [f"- {problem}" for problem in problems],
    }
    blocks = ["\n".join(f"{name:<15}{value or 'unknown'}" for name, value in facts.items())]
    blocks += ["\n  ".join([f"{title}:", *lines]) for title, lines in sections.items() if lines]
    return "\n\n".join(blocks + ["No problems found."] * (not problems))


def _model_line(summary: dict[str, Any]) -> str:
    total, active = summary["parameters"], summary["active_parameters"]
    line = f"{summary['model']}, {total:,} parameters" + f", of which a token uses {active:,}" * (active < total)
    return f"{line}; an adapter trains {trained:,}" if (trained := summary["adapter_parameters"]) else line


def _memory_lines(summary: dict[str, Any]) -> Iterator[str]:
    on_host = {"on the host": summary["host_memory"]} if summary["host_memory"] else {}
    return (f"{name:<12}{as_size(size):>12}" for name, size in ((summary["memory"] or {}) | on_host).items())


def _host_note(option: dict[str, Any]) -> list[str]:
    return [f"{as_size(option['host_memory'])} on the host per rank"] if option["host_memory"] else []


def _layout_lines(summary: dict[str, Any]) -> Iterator[str]:
    layouts = summary["layouts"]
    if not layouts:
        yield from ["none"] * (layouts is not None)
        return
    yield f"The fastest comes first, and tight ones last. The time of an update is {_ESTIMATED}."
    for option in layouts[:_LAYOUTS_SHOWN]:
        notes = [option["layout"], f"accumulation {option['settings']['gradient_accumulation_steps']}"]
        notes += [f"global batch {option['global_batch']:,}"] * (option["global_batch"] != summary["global_batch"])
        notes += [_recompute_note(**option["recompute"])] if option["recompute"] else []
        fit = _fit_line(option["memory"]["total"], notes + _host_note(option), summary["device_memory"])
        yield f"{_seconds(option['estimated_seconds']):>9} {fit}"
    if len(layouts) > _LAYOUTS_SHOWN:
        yield f"--json lists {len(layouts) - _LAYOUTS_SHOWN} more."
    yield f"The first of them: {as_flags(layouts[0]['settings'])}"


def _recompute_note(granularity: str, layers: int | None) -> str:
    where = f" in {layers} layer{'s' * (layers > 1)} per stage" if layers else ""
    return f"recompute{_RECOMPUTED_PARTS[granularity]}{where}"


def _seconds(time: dict[str, float]) -> str:
    return f"{time['total']:,.{2 if time['total'] >= 1 else 3}f} s"


def _remedy_lines(summary: dict[str, Any]) -> Iterator[str]:
    for remedy in summary["remedies"] or ():
        yield _fit_line(remedy["memory"]["total"], remedy["changes"] + _host_note(remedy), summary["device_memory"])
        yield f"{'':>10}  {as_flags(remedy['settings'])}"


def _fit_line(total: int, notes: list[str], device_memory: int) -> str:
    return f"{as_size(total):>10}  {', '.join(notes)}" + " (tight)" * (total > COMFORTABLE * device_memory)


def as_flags(settings: dict[str, Any]) -> str:
    words = {name: str(value).lower() if isinstance(value, bool) else str(value) for name, value in settings.items()}
    return " ".join(f"--{name} {shlex.quote(word)}" for name, word in words.items())


def as_size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 10) // 10, 3)
    return f"{count / 1024**power:,.2f} {'KMG'[power - 1]}iB"
