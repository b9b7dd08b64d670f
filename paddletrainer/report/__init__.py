"""`paddletrainer report`: the curves of one run or several, as a picture or a page."""

import argparse
import importlib.util
from pathlib import Path

from paddletrainer.errors import UserError
from paddletrainer.io.atomic import atomic_file

_MOST_RUNS = 24


def main(argv: list[str]) -> None:
    options = _parser().parse_args(argv)
    output = Path(options.output).expanduser()
    if output.suffix.lower() not in (".png", ".html", ".htm"):
        raise UserError(f"--output is {output}, but its name must end in .html or .png.")
    if len(options.runs) > _MOST_RUNS:
        raise UserError(f"{len(options.runs)} runs cannot be told apart in one report. Give at most {_MOST_RUNS}.")
    if importlib.util.find_spec("matplotlib") is None:
        raise UserError('A report needs matplotlib. Run pip install "paddletrainer[plot]".')
    from paddletrainer.report.figure import png
    from paddletrainer.report.page import page
    from paddletrainer.report.runs import read_runs

    runs = read_runs(options.runs)
    content = png(runs) if output.suffix.lower() == ".png" else page(runs).encode()
    try:
        with atomic_file(output.resolve()) as file:
            file.write(content)
    except OSError as error:
        raise UserError(f"Cannot write {output}: {error.strerror}. Name another file with --output.") from None
    print(output)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="paddletrainer report",
        description="Draw the loss, metrics, learning rate, gradient norm, speed and timers of runs, finished or not.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("runs", nargs="+", type=Path, metavar="RUN", help="an output_dir, a checkpoint, or a log file of either")
    add("-o", "--output", default="report.html", metavar="FILE", help="a .html page or .png (default: %(default)s)")
    return parser
