"""Failing together: what goes wrong on one rank is raised on all, so that none waits for it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from paddletrainer.distributed.group import Group
from paddletrainer.errors import UserError

__all__ = ["SaveError", "together", "writing"]


class SaveError(UserError, OSError):
    """The disk did not take what was to be saved."""


@contextmanager
def together(world: Group) -> Iterator[None]:
    """A block without collectives, which all ranks leave at once, and in the same way."""
    try:
        yield
    except Exception as error:
        world.gather_objects(str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}")
        raise
    for rank, failure in enumerate(world.gather_objects(None)):
        if failure is not None:
            raise UserError(f"On rank {rank}: {failure}")


@contextmanager
def writing(target: Path) -> Iterator[None]:
    """Put the system's errors in the user's terms."""
    try:
        yield
    except SaveError:
        raise
    except OSError as error:
        raise SaveError(
            f"{target} cannot be written: {error.strerror or error}. What was saved before is unharmed. "
            "Make room or allow writing there, or choose another output_dir."
        ) from error
