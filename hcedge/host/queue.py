"""A queue of work in stages, and the threads that take it in batches."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

_Item = TypeVar("_Item")

_PATIENCE_SECONDS = 0.25  # How long an item waits for a fuller batch while an earlier stage has work.
_LINGER_SECONDS = 0.05  # An idle thread ends after this, so an unused queue has none and never holds up an exit.


class Lanes:
    """How many threads may work at once, on the stages that share these lanes."""

    def __init__(self, count: int) -> None:
        self.count = self.free = count


@dataclass
class Stage(Generic[_Item]):
    work: Callable[[list[_Item]], None]
    """Handles one batch. It must not raise."""
    lanes: Lanes
    most_rows: int
    enough: Callable[[], int] = lambda: 1
    """With fewer items than this gives, the stage lets earlier stages go first, so that its batch can fill."""
    waiting: deque[tuple[_Item, int, float]] = field(default_factory=deque)
    """Each item, with its rows and the time at which it stops waiting for others."""

    @property
    def is_due(self) -> bool:
        return len(self.waiting) >= self.enough() or self.waiting[0][2] < time.monotonic()

    def take(self) -> list[_Item]:
        """Take one lane's share of the items, so that a few of them still spread over all the lanes."""
        share, room = max(math.ceil(len(self.waiting) / self.lanes.count), self.enough()), self.most_rows
        batch: list[_Item] = []
        while self.waiting and len(batch) < share and ((room := room - self.waiting[0][1]) >= 0 or not batch):
            batch.append(self.waiting.popleft()[0])
        return batch


class Queue:
    """Runs the last stage that is due, or else the first that has any work. Nothing waits while its lane is free."""

    def __init__(self, stages: Sequence[Stage[Any]]) -> None:
        self._stages = stages
        self._changed = threading.Condition(threading.Lock())
        self._idle_threads = 0

    def put(self, stage: Stage[_Item], item: _Item, rows: int = 1) -> None:
        with self._changed:
            stage.waiting.append((item, rows, time.monotonic() + _PATIENCE_SECONDS))
            if stage.lanes.free:
                self._call_thread()

    def clear(self, stage: Stage[_Item]) -> list[_Item]:
        """Take back the items that wait for this stage."""
        with self._changed:
            waiting, stage.waiting = stage.waiting, deque()
        return [item for item, _, _ in waiting]

    def _next_stage(self) -> Stage[Any] | None:
        ready = [stage for stage in self._stages if stage.waiting and stage.lanes.free]
        return next((stage for stage in reversed(ready) if stage.is_due), ready[0] if ready else None)

    def _call_thread(self) -> None:
        if self._idle_threads:
            self._changed.notify()
            return
        try:
            threading.Thread(target=self._work, name="hcedge", daemon=False).start()
            self._idle_threads += 1
        except RuntimeError:  # The system has no thread to give. One that is at work comes back for the rest.
            if all(stage.lanes.free == stage.lanes.count for stage in self._stages):
                raise

    def _work(self) -> None:
        while taken := self._take():
            stage, batch = taken
            stage.work(batch)
            batch.clear()  # An idle thread must not keep the items in memory.
            with self._changed:
                stage.lanes.free += 1
                self._idle_threads += 1

    def _take(self) -> tuple[Stage[Any], list[Any]] | None:
        with self._changed:
            stage = self._changed.wait_for(self._next_stage, _LINGER_SECONDS)
            self._idle_threads -= 1
            if stage is None:
                return None
            stage.lanes.free -= 1
            batch = stage.take()
            if self._next_stage():
                self._call_thread()
            return stage, batch
