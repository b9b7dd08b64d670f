"""The `paddletrainer` command. A command's module is imported only when it is run."""

import argparse
import pkgutil
import signal
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

from paddletrainer import __version__
from paddletrainer.errors import UserError
from paddletrainer.logs import close_bars

__all__ = ["main", "run"]


class Command(NamedTuple):
    target: str
    summary: str


COMMANDS = {
    "finetune": Command("paddletrainer.recipes.finetune:main", "fine-tune a language model, whole or with LoRA"),
    "pretrain": Command("paddletrainer.recipes.pretrain:main", "pretrain a language model on token files"),
    "dpo": Command(
        "paddletrainer.recipes.dpo:main", "train a language model on pairs of preferred and rejected answers"
    ),
    "preprocess": Command("paddletrainer.recipes.preprocess:main", "turn text into token files for pretraining"),
    "generate": Command("paddletrainer.recipes.generate:main", "generate text from a model or an adapter"),
    "export": Command("paddletrainer.recipes.export:main", "write a whole model folder from a checkpoint or adapter"),
    "check": Command("paddletrainer.recipes.check:main", "check a config, its data and its memory before a launch"),
    "launch": Command("paddletrainer.distributed.launch:main", "run a script in several processes on this machine"),
    "report": Command("paddletrainer.report:main", "draw the curves of one run or several"),
    "schema": Command("paddletrainer.recipes.schema:main", "print the JSON Schema of a recipe's config files"),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command that the first word names, and return the exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    name = _parser().parse_args(words[:1] or ["--help"]).command
    return run(lambda rest: pkgutil.resolve_name(COMMANDS[name].target)(rest), words[1:])


def run(command: Callable[[list[str]], int | None], argv: list[str]) -> int:
    """Run a command and return its exit status. Bad input ends in one message, without a traceback."""
    try:
        try:
            return command(argv) or 0
        finally:
            close_bars()
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 128 + signal.SIGINT


def _parser() -> argparse.ArgumentParser:
    listing = "\n".join(f"  {name:<12}{command.summary}" for name, command in COMMANDS.items())
    parser = argparse.ArgumentParser(
        prog="paddletrainer",
        usage="%(prog)s [--version] COMMAND [ARGUMENTS...]",
        description=f"commands:\n{listing}",
        epilog="`paddletrainer COMMAND --help` describes a command.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="one of the commands above")
    return parser
