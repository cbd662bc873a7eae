"""Running the app under uvicorn."""

import ipaddress
import logging
import signal
import socket
from collections.abc import Callable
from functools import partial
from typing import Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from hcedge.errors import HcedgeError
from hcedge.host.progress import log
from hcedge.inference.asynchronous import MAX_PENDING
from hcedge.inference.classifier import Classifier
from hcedge.serving.app import create_app

_IDLE_SECONDS = 75  # longer than a load balancer's usual 60, which would otherwise reuse a connection as it closes


def serve(
    load: Callable[[], Classifier],
    host: str = "127.0.0.1",
    port: int = 8000,
    *,
    token: str | None = None,
    no_auth: bool = False,
    max_pending: int = MAX_PENDING,
    upload_seconds: float = 30,
) -> None:
    """Serve until SIGTERM or Ctrl-C, and then finish what was accepted. `load` is called once the port is ours."""
    with _bind(host, port, may_be_public=bool(token) or no_auth) as listener, load() as classifier:
        logging.getLogger("python_multipart").setLevel(logging.CRITICAL)  # its warnings quote the body
        config = uvicorn.Config(
            create_app(classifier, token=token, max_pending=max_pending),
            http=partial(_Connection, upload_seconds),  # type: ignore[arg-type]
            ws="none",
            lifespan="on",
            log_level="error",
            access_log=False,  # a careless client may put a caption in the URL
            server_header=False,
            timeout_keep_alive=_IDLE_SECONDS,
        )
        server = _Server(config)
        signal.signal(signal.SIGTERM, server.handle_exit)  # uvicorn raises it again at the end, and that is no failure
        server.run([listener])
    if not server.started:
        raise HcedgeError("the server did not start")


def _bind(host: str, port: int, *, may_be_public: bool) -> socket.socket:
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not (may_be_public or ipaddress.ip_address(address[0]).is_loopback):
            raise HcedgeError(
                f"other machines can reach {host}: set HCEDGE_TOKEN or give --token-file, "
                "or pass --no-auth if something else guards the port"
            )
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise HcedgeError(f"cannot listen on {host}, port {port}: {error}") from error
    return listener


class _Server(uvicorn.Server):
    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        if self.started and sockets:
            host, port = sockets[0].getsockname()[:2]
            log.info("Ready on http://%s:%d", f"[{host}]" if ":" in host else host, port)


class _Connection(H11Protocol):
    """Drops a client whose request is not whole in time. uvicorn alone would wait for ever, also when shutting down."""

    def __init__(self, upload_seconds: float, **settings: Any) -> None:
        super().__init__(**settings)
        self._upload_seconds = upload_seconds
        self._timer, self._receiving = self.loop.call_later(upload_seconds, self._expire), False

    def data_received(self, data: bytes) -> None:
        if not self._receiving:
            self._disarm()
            self._timer, self._receiving = self.loop.call_later(self._upload_seconds, self._expire), True
        super().data_received(data)

    def on_response_complete(self) -> None:
        self._disarm()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._disarm()
        super().connection_lost(exc)

    def _disarm(self) -> None:
        self._timer.cancel()
        self._receiving = False

    def _expire(self) -> None:
        if not self.cycle or self.cycle.more_body or self.cycle.response_complete:  # else the client waits for us
            self.transport.abort()
