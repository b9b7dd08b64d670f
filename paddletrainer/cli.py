"""The `paddletrainer` command. A command's module is imported only when it is run."""

import argparse
import pkgutil
import signal
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

from paddletrainer import __version__
from paddletrainer.errors import UserError
from paddletrainer.io.interrupts import Interruption
from paddletrainer.io.streams import guarded_streams
from paddletrainer.monitoring.messages import close_bars, warn_of_stdout_failure
from paddletrainer.recipes import CATALOG

__all__ = ["main", "run"]


class Command(NamedTuple):
    target: str
    summary: str


COMMANDS = {
    **{name: Command(f"{recipe}.main", summary) for name, (recipe, summary) in CATALOG.items()},
    "train": Command("paddletrainer.recipes.train:main", "run a config of PaddleFormers: SFT, DPO or PT"),
    "preprocess": Command("paddletrainer.recipes.preprocess:main", "turn text into token files for pretraining"),
    "generate": Command("paddletrainer.recipes.generate:main", "generate text from a model or an adapter"),
    "export": Command("paddletrainer.recipes.export:main", "write a whole model folder from a checkpoint or adapter"),
    "check": Command("paddletrainer.recipes.check:main", "check a config, its data and its memory before a launch"),
    "launch": Command(
        "paddletrainer.distributed.launcher.command:main", "run a script in several processes on this machine"
    ),
    "report": Command("paddletrainer.report:main", "draw the curves of one run or several"),
    "schema": Command("paddletrainer.recipes.schema:main", "print the JSON Schema of a recipe's config files"),
}
_OTHER_TOOLS_COMMANDS = {
    "sft": "finetune",
    "pt": "pretrain",
    "rm": "reward",
    "merge": "export",
    "chat": "generate",
    "infer": "generate",
}
# What these commands print is their whole result, so they end when it cannot be written.
_PRINTING_COMMANDS = ("generate", "check", "schema")


class _ReaderGone(BaseException):
    """The pipe behind standard output has been closed, as `head` does when it has read enough."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command that the first word names, and return the exit status."""
    words = list(sys.argv[1:] if argv is None else argv)

    def dispatch(words: list[str]) -> int | None:
        parser = _parser()
        if words and words[0] not in COMMANDS and not words[0].startswith("-"):
            parser.error(f"{words[0]!r} is not a command.{_command_hint(words[0])}")
        name = parser.parse_args(words[:1] or ["--help"]).command
        return pkgutil.resolve_name(COMMANDS[name].target)(words[1:])

    return run(dispatch, words, prints_result=bool(words) and words[0] in _PRINTING_COMMANDS)


def run(command: Callable[[list[str]], int | None], argv: list[str], prints_result: bool = False) -> int:
    """Run a command and return its exit status. Bad input or a signal ends in one message, without a traceback."""
    interruption = Interruption()
    with guarded_streams(_end_command if prints_result else _warn_unless_closed):
        try:
            with interruption.listening():
                try:
                    status = command(argv) or 0
                    sys.stdout.flush()
                finally:
                    close_bars()
        except _ReaderGone:
            return 128 + (interruption.number or signal.SIGPIPE)
        except (Exception, KeyboardInterrupt) as error:
            if interruption.number or isinstance(error, KeyboardInterrupt):
                print("interrupted", file=sys.stderr)
                return 128 + (interruption.number or signal.SIGINT)
            if not isinstance(error, UserError):
                raise
            print(f"error: {error}", file=sys.stderr)
            return 1
    return 128 + interruption.number if interruption.number else status


def _command_hint(word: str) -> str:
    from paddletrainer.arguments.misspellings import suggestion

    if word.lower().endswith((".json", ".yaml", ".yml")):
        return f" Put one before the config, as in: paddletrainer finetune {word}"
    meant = _OTHER_TOOLS_COMMANDS.get(word.lower(), word)
    return suggestion(meant, COMMANDS) or f" The commands are: {', '.join(COMMANDS)}."


def _warn_unless_closed(error: Exception) -> None:
    if not isinstance(error, BrokenPipeError):
        warn_of_stdout_failure(error)


def _end_command(error: Exception) -> None:
    if isinstance(error, UnicodeEncodeError):
        warn_of_stdout_failure(error)
    elif isinstance(error, BrokenPipeError):
        raise _ReaderGone
    else:
        raise UserError(f"Standard output cannot be written: {getattr(error, 'strerror', None) or error}.")


def _parser() -> argparse.ArgumentParser:
    listing = "\n".join(f"  {name:<15}{command.summary}" for name, command in COMMANDS.items())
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
