"""What belongs to one process. A forked child gets no copy of its parent's threads, children or CUDA context."""

import ctypes
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

_Value = TypeVar("_Value")


class PerProcess(Generic[_Value]):
    """A value that each process makes for itself on first use. This process starts with `first`, if that is given."""

    def __init__(self, make: Callable[[], _Value], first: _Value | None = None) -> None:
        self._make, self._value, self._lock = make, first, threading.Lock()
        _HOLDERS.add(self)

    def get(self) -> _Value:
        with self._lock:
            if self._value is None:
                self._value = self._make()
            return self._value

    def held(self) -> _Value | None:
        """Return this process's value if it has one, without making it."""
        return self._value

    def _abandon(self) -> None:
        """Freeing the parent's value would wait for ever on threads that were not copied, so it is never freed."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._value))
        self._value, self._lock = None, threading.Lock()


class _Delays(threading.Condition):
    """Counts the blocks that a fork must wait for."""

    count = 0

    def hold_none(self) -> None:
        self.acquire()
        self.wait_for(lambda: not self.count)


@contextmanager
def no_forks() -> Iterator[None]:
    """Make a fork in another thread wait until this block has ended."""
    with _DELAYS:
        _DELAYS.count += 1
    try:
        yield
    finally:
        with _DELAYS:
            _DELAYS.count -= 1
            _DELAYS.notify_all()


def _start_afresh() -> None:
    _DELAYS.release()
    for holder in _HOLDERS:
        holder._abandon()


_HOLDERS: weakref.WeakSet[PerProcess[Any]] = weakref.WeakSet()
_DELAYS = _Delays(threading.Lock())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_DELAYS.hold_none, after_in_parent=_DELAYS.release, after_in_child=_start_afresh)
