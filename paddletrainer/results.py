"""Final metrics, for people and for files."""

import datetime
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from paddletrainer.jsonfile import read_json, write_json

__all__ = ["format_metrics", "metrics_table", "write_results"]


def format_metrics(metrics: Mapping[str, Any]) -> dict[str, Any]:
    return {key: _readable(key, value) for key, value in metrics.items()}


def metrics_table(split: str, metrics: Mapping[str, Any]) -> str:
    key_width = max(map(len, metrics), default=0)
    value_width = max((len(str(value)) for value in metrics.values()), default=0)
    lines = [f"  {key:<{key_width}} = {metrics[key]!s:>{value_width}}" for key in sorted(metrics)]
    return "\n".join([f"***** {split} metrics *****", *lines])


def write_results(folder: Path, split: str, metrics: Mapping[str, Any], combined: bool) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / f"{split}_results.json", metrics)
    if combined:
        everything = folder / "all_results.json"
        earlier = read_json(everything) if everything.exists() else {}
        write_json(everything, {**earlier, **metrics})


def _readable(key: str, value: Any) -> Any:
    if "_mem_" in key:
        return f"{int(value) >> 20}MB"
    if key.endswith("_runtime"):
        seconds, hundredths = divmod(int(100 * value), 100)
        return f"{datetime.timedelta(seconds=seconds)}.{hundredths:02d}"
    return round(value, 4) if isinstance(value, float) else value
