"""Whether a script's run replaces the one in `output_dir`, if `overwrite_output_dir` does not say.

A script that is started again must go on from its checkpoints, as a command does. A notebook's cell that runs again
is meant to train again. So only a run that this very process has finished is replaced.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from paddletrainer.checkpoint import folders
from paddletrainer.errors import UserError
from paddletrainer.recipes.output import RunFolder

_finished_here: set[Path] = set()


@contextmanager
def overwriting_decided(args: Any, resume_from_checkpoint: Any = None) -> Iterator[None]:
    """Give `overwrite_output_dir` its value inside the block. Outside it, the config may serve for another folder."""
    given = args.overwrite_output_dir
    if given is None:
        is_repeated = _folder(args) in _finished_here and not (resume_from_checkpoint or args.resume_from_checkpoint)
        args.overwrite_output_dir = is_repeated or resume_from_checkpoint is False
    try:
        yield
    finally:
        args.overwrite_output_dir = given


def resume_point(args: Any) -> str | bool | None:
    """Return what `train()` resumes from if it is given nothing."""
    output = RunFolder(args)
    if not args.resume_from_checkpoint and (changes := output.changed_settings()):  # It was edited, not restarted.
        raise UserError(
            f"{output.checkpoint} belongs to a run with other settings: {changes}. To start a new run, set "
            "overwrite_output_dir or name another output_dir. To go on with the change, set resume_from_checkpoint."
        )
    return output.resume_point()


@contextmanager
def noting_the_end(args: Any) -> Iterator[None]:
    """Remember whether the run inside the block has finished, or has left checkpoints from which to go on."""
    try:
        yield
    except BaseException:
        if folders.all_checkpoints(_folder(args)):
            _finished_here.discard(_folder(args))
        raise
    _finished_here.add(_folder(args))


def _folder(args: Any) -> Path:
    return Path(args.output_dir).resolve()
