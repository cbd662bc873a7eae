"""What to do when a process forks, since the child gets no copy of its threads or of its CUDA context."""

import ctypes
import os
import weakref

from hcedge.errors import DeviceError


def refuse_forked(process: int) -> None:
    """Raise unless this is the process that opened the GPU."""
    if process != os.getpid():
        raise DeviceError(
            "CUDA does not survive a fork: create the Classifier in each worker (with gunicorn, turn off preload_app)"
        )


def abandon_on_fork(owner: object) -> None:
    """Keep a forked child from freeing this object, which would wait for ever on threads that were not copied."""
    _SESSION_OWNERS.add(owner)


def _abandon_sessions() -> None:
    for owner in _SESSION_OWNERS:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))


_SESSION_OWNERS: "weakref.WeakSet[object]" = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_sessions)
