"""`paddletrainer check`: whether a config is valid for so many devices. It needs neither Paddle nor weights."""

import argparse
import json
import logging
import pkgutil
import re
from collections.abc import Iterator
from contextlib import contextmanager

from paddletrainer.arguments import planning
from paddletrainer.arguments.findings import collecting
from paddletrainer.monitoring.messages import logger
from paddletrainer.recipes import CATALOG, train
from paddletrainer.recipes.check.cluster import USUAL_MACHINE, Cluster
from paddletrainer.recipes.check.jobs import examine
from paddletrainer.recipes.check.report import summarize
from paddletrainer.recipes.check.text import as_text
from paddletrainer.recipes.recipe import Recipe

_MOST_PROCESSES = 1 << 17


def main(argv: list[str]) -> int:
    """Print the plan and all its problems. The status is 1 if there is any."""
    parser = _parser()
    if argv and argv[0].lower().endswith((".json", ".yaml", ".yml")):
        parser.error(f"Name the recipe before the config, as in: paddletrainer check finetune {argv[0]}")
    options, rest = parser.parse_known_args(argv)
    if options.nnodes and options.nproc % options.nnodes:
        parser.error(
            f"--nproc {options.nproc} cannot be divided among --nnodes {options.nnodes}. --nproc counts the devices "
            f"of all machines together, so for {options.nproc} on each, give --nproc {options.nproc * options.nnodes}."
        )
    cluster = Cluster(options.nproc, options.nproc // options.nnodes if options.nnodes else USUAL_MACHINE)
    with planning(options.nproc), collecting() as found:
        recipe = _build_recipe(options.recipe, rest)
    with _warnings_into(found.warnings):
        job = examine(recipe, found.missing)
    summary = summarize(job, recipe, found, cluster, options.device_memory)
    print(json.dumps(summary, indent=2) if options.json else as_text(summary))
    return 1 if summary["problems"] else 0


def _build_recipe(command: str, argv: list[str]) -> Recipe:
    prog = f"paddletrainer check {command}"
    if command == "train":
        return train.build_recipe(argv, prog)
    return pkgutil.resolve_name(CATALOG[command][0]).from_command(argv, prog)


@contextmanager
def _warnings_into(warnings: list[str]) -> Iterator[None]:
    """Put into the report the warnings that a run would log, such as those of the data readers."""

    def divert(record: logging.LogRecord) -> bool:
        if record.levelno == logging.WARNING:
            warnings.append(record.getMessage())
        return record.levelno != logging.WARNING

    logger.addFilter(divert)
    try:
        yield
    finally:
        logger.removeFilter(divert)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="paddletrainer check",
        usage="%(prog)s RECIPE CONFIG [--nproc N] [--nnodes N] [--device_memory SIZE] [--json] [--NAME VALUE ...]",
        description="Check a config before a launch. The config and any other flags are those of the recipe.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("recipe", choices=(*CATALOG, "train"))
    add("--nproc", type=_processes, default=1, metavar="N", help="the devices of all machines together (default: 1)")
    add("--nnodes", type=_processes, metavar="N", help=f"the machines (default: one for each {USUAL_MACHINE} devices)")
    add("--device_memory", type=_bytes, metavar="SIZE", help="such as 80GB; ranks the layouts that fit")
    add("--json", action="store_true", help="print JSON, with sizes in bytes")
    return parser


def _processes(text: str) -> int:
    if not re.fullmatch("[0-9]{1,6}", text) or not 1 <= int(text) <= _MOST_PROCESSES:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {_MOST_PROCESSES}")
    return int(text)


def _bytes(text: str) -> int:
    """Parse a size. Memory is sold in powers of two, so 80GB means 80 GiB."""
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) ?([KMGT])(?:I?B)?", text.strip().upper())
    if not match or not (size := int(float(match[1]) * 1024 ** ("KMGT".index(match[2]) + 1))):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size with its unit, such as 80GB or 512MiB")
    return size
