"""Running the app under uvicorn: the port, the signals and the shutdown."""

import asyncio
import ipaddress
import logging
import os
import signal
import socket
import threading
from collections.abc import Callable, Coroutine
from contextlib import ExitStack
from functools import partial

import uvicorn

from hcedge.errors import HcedgeError
from hcedge.host.progress import log
from hcedge.inference.classifier import Classifier
from hcedge.serving.app import app_for, check_token
from hcedge.serving.connections import Connection
from hcedge.serving.memory import limit_memory_pools
from hcedge.serving.service import Service

_IDLE_SECONDS = 75  # Load balancers usually keep a connection for 60, and would otherwise reuse one as it closes.


def serve(
    load: Callable[[], Classifier],
    host: str = "127.0.0.1",
    port: int = 8000,
    *,
    token: str | None = None,
    no_auth: bool = False,
    max_pending: int | None = None,
    upload_seconds: float = 30,
    shutdown_seconds: float = 60,
) -> None:
    """Serve until SIGTERM or Ctrl-C, and then finish the requests that were accepted. Call it on the main thread.

    Args:
        load: Makes the classifier. It is called once the port is ours, and again at each SIGHUP.
        token: As in `create_app`. Any host but loopback needs a token, or else `no_auth`.
        upload_seconds: How long a client may take to send a request, or to take an answer.
        shutdown_seconds: If the accepted requests take longer than this to finish, the process exits with status 1.
    """
    check_token(token)
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)  # Its warnings quote the body.
    limit_memory_pools()
    with _bind(host, port, may_be_public=token is not None or no_auth) as listener, ExitStack() as cleanup:
        hangups: list[int] = []  # A signal's handler must take no lock, so this is not an event.
        if hasattr(signal, "SIGHUP"):  # It is caught before the first load, since by default it ends the process.
            previous = signal.signal(signal.SIGHUP, lambda number, _: hangups.append(number))
            cleanup.callback(signal.signal, signal.SIGHUP, previous)
        service = Service(load(), max_pending)
        config = uvicorn.Config(
            app_for(service, token),
            http=partial(Connection, upload_seconds),  # type: ignore[arg-type]
            ws="none",
            lifespan="on",
            log_level="error",
            access_log=False,  # A careless client may put a caption in the URL.
            server_header=False,
            timeout_keep_alive=_IDLE_SECONDS,
        )
        deadline = threading.Timer(shutdown_seconds, _give_up, [shutdown_seconds])
        cleanup.callback(deadline.cancel)
        cleanup.callback(lambda: service.model.classifier.close())
        server = _Server(config, hangups, partial(service.reload, load), deadline)
        # uvicorn raises SIGTERM again once it has shut down. With this handler in place, that is not a failure.
        signal.signal(signal.SIGTERM, server.handle_exit)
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


def _give_up(seconds: float) -> None:
    """A thread that is stuck in a decoder or a driver cannot be stopped, and a normal exit would wait for it."""
    log.warning("Exiting with requests unfinished, %g seconds after the signal to stop", seconds)
    os._exit(1)


class _Server(uvicorn.Server):
    """uvicorn's server with reloads. One runs at a time, and any SIGHUPs that arrive meanwhile cause one more."""

    def __init__(
        self,
        config: uvicorn.Config,
        hangups: list[int],
        reload: Callable[[], Coroutine[None, None, None]],
        deadline: threading.Timer,
    ) -> None:
        super().__init__(config)
        self._hangups, self._reload, self._deadline = hangups, reload, deadline
        self._reloading: asyncio.Task[None] | None = None

    async def main_loop(self) -> None:
        host, port = self.servers[0].sockets[0].getsockname()[:2]
        log.info("Ready on http://%s:%d", f"[{host}]" if ":" in host else host, port)
        await super().main_loop()
        self._deadline.start()

    async def on_tick(self, counter: int) -> bool:
        if self._hangups and (self._reloading is None or self._reloading.done()):
            self._hangups.clear()
            self._reloading = asyncio.create_task(self._reload())
            self.server_state.tasks.add(self._reloading)  # uvicorn waits for these before it stops the app.
            self._reloading.add_done_callback(self.server_state.tasks.discard)
        return await super().on_tick(counter)
