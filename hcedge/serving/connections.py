"""Deadlines for slow clients. On its own, uvicorn would wait for such a client for ever, even while it shuts down."""

import asyncio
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
        self._seconds = upload_seconds
        self._deadlines: dict[str, asyncio.TimerHandle] = {}

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # Any byte that the client does not take now calls `pause_writing`.
        self._watch_request()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._watch_request()

    def on_response_complete(self) -> None:
        self._await_client("request", waiting=False)
        super().on_response_complete()  # This starts the next pipelined request, if there is one.
        self._watch_request()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._await_client("answer", waiting=True)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._await_client("answer", waiting=False)

    def connection_lost(self, exc: Exception | None) -> None:
        for deadline in self._deadlines.values():
            deadline.cancel()
        super().connection_lost(exc)

    def _watch_request(self) -> None:
        """Run the deadline while a request is incomplete. Between requests, uvicorn's keep-alive timer takes over."""
        kept_alive = self.timeout_keep_alive_task is not None and not self.conn.trailing_data[0]
        state = self.conn.their_state
        self._await_client("request", waiting=state is h11.SEND_BODY or (state is h11.IDLE and not kept_alive))

    def _await_client(self, what: str, *, waiting: bool) -> None:
        """Start or stop a deadline. One that is running keeps its first start."""
        if waiting and what not in self._deadlines:
            self._deadlines[what] = self.loop.call_later(self._seconds, self.transport.abort)
        elif not waiting and what in self._deadlines:
            self._deadlines.pop(what).cancel()
