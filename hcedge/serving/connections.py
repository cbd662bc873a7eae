"""Deadlines for slow clients. On its own, uvicorn would wait for such a client for ever, even while it shuts down."""

import asyncio
from collections.abc import Callable
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol


class Connection(H11Protocol):
    """An HTTP connection that is dropped when the client takes too long to send a request or to take an answer.

    The deadline follows the parser's state and not the arrival of data, so it also holds for a request that was
    pipelined behind another. Time that the client spends waiting for us is never counted.
    """

    def __init__(self, upload_seconds: float, **settings: Any) -> None:
        super().__init__(**settings)
        self._sending = _Deadline(self.loop, upload_seconds, self._drop)
        self._taking = _Deadline(self.loop, upload_seconds, self._drop)

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # Any byte that the client does not take now calls `pause_writing`.
        self._watch_request()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._watch_request()

    def on_response_complete(self) -> None:
        self._sending.stop()
        super().on_response_complete()  # This starts the next pipelined request, if there is one.
        self._watch_request()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._taking.start()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._taking.stop()

    def connection_lost(self, exc: Exception | None) -> None:
        self._sending.stop()
        self._taking.stop()
        super().connection_lost(exc)

    def _watch_request(self) -> None:
        """Run the deadline while a request is incomplete. Between requests, uvicorn's keep-alive timer takes over."""
        kept_alive = self.timeout_keep_alive_task is not None and not self.conn.trailing_data[0]
        if self.conn.their_state is h11.SEND_BODY or (self.conn.their_state is h11.IDLE and not kept_alive):
            self._sending.start()
        else:
            self._sending.stop()

    def _drop(self) -> None:
        self.transport.abort()


class _Deadline:
    """A timer that keeps its first start until it is stopped."""

    def __init__(self, loop: asyncio.AbstractEventLoop, seconds: float, expire: Callable[[], None]) -> None:
        self._loop, self._seconds, self._expire = loop, seconds, expire
        self._timer: asyncio.TimerHandle | None = None

    def start(self) -> None:
        self._timer = self._timer or self._loop.call_later(self._seconds, self._expire)

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None
