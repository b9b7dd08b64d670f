"""A group's own TCP store, in which its members meet and leave messages for each other."""

import collections
import contextlib
import os
import signal
import socket
from collections.abc import Iterator
from typing import Any

from paddle.base import core

from paddletrainer.distributed import lifeline
from paddletrainer.distributed.layout import launched

__all__ = ["Mailbox", "open_store", "uninterrupted"]

_HANDLED = {getattr(signal, f"SIG{name}") for name in ("INT", "TERM", "HUP", "CHLD", "ALRM", "USR1", "USR2", "WINCH")}


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Leave signals to other threads. The store takes an interrupted read for a broken connection.

    Threads that start inside keep the mask for good. Python's handlers run once the block is left.
    """
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, _HANDLED)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


class Mailbox:
    """Numbered keys in a store. All members count alike, so they agree on each key without talking."""

    def __init__(self, store: Any, prefix: str, rank: int, size: int) -> None:
        self._store, self._prefix, self._rank, self._size = store, prefix, rank, size
        self._counts: collections.Counter[str] = collections.Counter()

    @uninterrupted()
    def meet(self) -> None:
        """Wait for all members. Gloo would give up on one that is 30 seconds late."""
        key = self._next_key("met")
        if self._store.add(f"{self._prefix}/arrivals", 1) % self._size == 0:
            self._store.set(key, "1")
        else:
            self._take(key)

    @uninterrupted()
    def leave(self) -> None:
        """Rank 0 serves the store, so it goes on, and perhaps exits, only when the others are done with it."""
        key = self._next_key("left")
        if self._rank:
            self._store.set(f"{key}/{self._rank}", "1")
        else:
            for rank in range(1, self._size):
                self._take(f"{key}/{rank}")

    @uninterrupted()
    def send(self, data: bytes, destination: int) -> None:
        self._store.set(self._next_key(f"{self._rank}>{destination}"), data)

    def expect(self, source: int) -> str:
        """The key of the next message from `source`."""
        return self._next_key(f"{source}>{self._rank}")

    @uninterrupted()
    def receive(self, key: str) -> bytes:
        data = self._take(key)
        self._store.set(key, "-")  # the store cannot delete; this frees the message
        return data

    def _take(self, key: str) -> bytes:
        with lifeline.waiting():
            return self._store.get(key)  # which waits for the key

    def _next_key(self, channel: str) -> str:
        self._counts[channel] += 1
        return f"{self._prefix}/{channel}/{self._counts[channel]}"


def open_store(job_store: Any, group_id: int, rank: int) -> Any:
    """A store for one group, served by its rank 0. In a shared one, gloo reads another group's stale keys."""
    key = f"cpu_adapter/address/{group_id}"
    if rank == 0:
        host = launched().host
        store, port = _serve(host)
        _send_without_delay(port)  # before anyone connects: accepted sockets inherit it
        job_store.set(key, f"{host}:{port}")
    else:
        with lifeline.waiting():
            host, _, digits = job_store.get(key).decode().partition(":")
        store = core.TCPStore(host, int(digits), False, 0)
        _send_without_delay(int(digits))
    return store


def _serve(host: str, attempts: int = 10) -> tuple[Any, int]:
    with socket.create_server((host, 0)) as probe:
        port = probe.getsockname()[1]
    try:
        return core.TCPStore(host, port, True, 0), port
    except (OSError, ValueError, RuntimeError):  # another process took the port in between
        if attempts == 1:
            raise
        return _serve(host, attempts - 1)


def _send_without_delay(port: int) -> None:
    """Set TCP_NODELAY on this process's sockets of one store. A request otherwise takes 40 ms."""
    default_timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(None)  # with a timeout, wrapping a socket would make it non-blocking
    try:
        for descriptor in map(int, os.listdir("/dev/fd")):
            with contextlib.suppress(OSError):  # not a socket, or not connected
                found = socket.socket(fileno=descriptor)
                try:
                    is_tcp = found.family in (socket.AF_INET, socket.AF_INET6)
                    if is_tcp and (found.getsockname()[1] == port or found.getpeername()[1] == port):
                        found.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                finally:
                    found.detach()
    finally:
        socket.setdefaulttimeout(default_timeout)
