"""What belongs to one process. A forked child gets no copy of its parent's threads, children or CUDA context."""

import ctypes
import os
import threading
import weakref
from collections.abc import Callable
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


def _start_afresh() -> None:
    for holder in _HOLDERS:
        holder._abandon()


_HOLDERS: weakref.WeakSet[PerProcess[Any]] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
