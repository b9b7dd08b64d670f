"""Turns SIGTERM and Ctrl-C into a request that the loop reads between updates."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

__all__ = ["StopRequest"]


class StopRequest:
    """`number` is that of the signal which has come, or 0."""

    def __init__(self) -> None:
        self.number = 0
        self._interrupts = 0
        self._listener = 0

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Python delivers signals to the main thread only, so in any other this does nothing."""
        self.number, self._interrupts, self._listener = 0, 0, os.getpid()
        with ExitStack() as undo:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGTERM, signal.SIGINT):
                    undo.callback(signal.signal, number, signal.signal(number, self._handle) or signal.SIG_DFL)
            try:
                yield
            except Exception as error:
                if self._interrupts > 1:  # Paddle turns what is raised in a backward pass into an OSError
                    raise KeyboardInterrupt from error
                raise

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._listener:  # a forked helper inherits the handler, and must stay easy to end
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        self._interrupts += number == signal.SIGINT
        if number == signal.SIGINT and self._interrupts > 1:
            raise KeyboardInterrupt
        self.number = self.number or number
