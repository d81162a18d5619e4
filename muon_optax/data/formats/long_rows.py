"""Readers in one process take turns at long rows.

A row takes several times its size while it is gathered and parsed, and readers of like files meet
their long rows together. Short rows never wait.
"""

import contextlib
import ctypes
import threading
from collections.abc import Iterator
from typing import TypeVar

import pyarrow as pa

T = TypeVar("T")

# In characters.
LONG_ROW = 2**22


class _Thread(threading.local):
    stop: threading.Event | None = None  # Set only inside ``next_in_turn``.
    has_turn = False


_thread, _turn = _Thread(), threading.Lock()


def next_in_turn(rows: Iterator[T], stop: threading.Event) -> T | None:
    """``next(rows, None)``, which waits for its turn if the row is long, unless ``stop`` is set."""
    _thread.stop = stop
    try:
        return next(rows, None)
    finally:
        _thread.stop = None
        if _thread.has_turn:
            _thread.has_turn = False
            _turn.release()


def return_memory() -> None:
    """Allocators keep what a thread frees for that thread, so turns alone would save nothing."""
    pa.default_memory_pool().release_unused()
    with contextlib.suppress(AttributeError, OSError, TypeError):  # Only glibc has this.
        ctypes.CDLL(None).malloc_trim(0)


def gathered(length: int) -> None:
    """A format calls this as a row grows. Outside ``next_in_turn`` it does nothing."""
    if length > LONG_ROW and (stop := _thread.stop):
        while not (_thread.has_turn or stop.is_set()):
            _thread.has_turn = _turn.acquire(timeout=0.1)
