"""Whether a loaded model still works."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from hcedge.errors import HcedgeError
from hcedge.host.progress import log

FRESH_SECONDS = 10
"""A model that has scored a meme this recently, with no fault since, needs no test."""
STALL_SECONDS = 120
"""A model whose test has taken this long, while it scored nothing else either, counts as broken."""

_PATIENCE_SECONDS = 0.5  # How long a health check waits for a test. Kubernetes gives up after 1 second.


class Watchdog:
    """Judges a model by its latest answers, and tests it when those are old or the last one was a fault.

    A load balancer sends no memes to a server that is not ready, so only such a test can bring the server back. It also
    keeps a fault that one odd meme caused from taking a healthy server out of service.

    Args:
        test: Scores a sample meme, and raises if that fails.
    """

    def __init__(self, test: Callable[[], Awaitable[None]]) -> None:
        self._test = test
        self._testing: asyncio.Task[None] | None = None
        self._succeeded_at = self._tested_at = time.monotonic()
        self._faulty = False

    def succeeded(self) -> None:
        self._faulty, self._succeeded_at = False, time.monotonic()

    def failed(self, error: Exception) -> None:
        if not self._faulty:  # A broken device fails every request in the same way, and one line says that.
            log.warning("The model failed: %s", describe_fault(error))
        self._faulty = True

    async def is_ready(self) -> bool:
        if self._faulty or time.monotonic() - self._succeeded_at > FRESH_SECONDS:
            if self._testing is None:
                self._testing, self._tested_at = asyncio.create_task(self._run_test()), time.monotonic()
            await asyncio.wait([self._testing], timeout=_PATIENCE_SECONDS)
        waited = time.monotonic() - max(self._tested_at, self._succeeded_at) if self._testing else 0
        return not self._faulty and waited < STALL_SECONDS

    async def _run_test(self) -> None:
        try:
            await self._test()
        except Exception as error:
            self.failed(error)
        else:
            self.succeeded()
        finally:
            self._testing = None


def describe_fault(error: Exception) -> str:
    """Describe a fault without quoting a request. Another library's message could hold a caption, so it is left out."""
    return str(error) if isinstance(error, HcedgeError) else f"an unexpected {type(error).__name__}"
