"""Running the app under uvicorn: the port, the signals and the shutdown."""

import asyncio
import logging
import os
import signal
import threading
from collections.abc import Callable, Coroutine
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import uvicorn

from hcedge.errors import HcedgeError
from hcedge.host.progress import log
from hcedge.inference.classifier import Classifier
from hcedge.serving.app import app_for
from hcedge.serving.connections import Connection
from hcedge.serving.listening import address_of, bind_path, bind_port
from hcedge.serving.memory import limit_memory_pools
from hcedge.serving.service import Service
from hcedge.serving.tokens import Tokens

_IDLE_SECONDS = 75  # Load balancers usually keep a connection for 60, and would otherwise reuse one as it closes.


def serve(
    load: Callable[..., Classifier],
    host: str | None = None,
    port: int | None = None,
    *,
    unix_socket: str | os.PathLike[str] | None = None,
    token: str | None = None,
    moderator_token: str | None = None,
    no_auth: bool = False,
    max_pending: int | None = None,
    upload_seconds: float = 30,
    shutdown_seconds: float = 60,
) -> None:
    """Serve until SIGTERM or Ctrl-C, and then finish the requests that were accepted. Call it on the main thread.

    Args:
        load: Makes the classifier. It is called once the port is ours, and again at each SIGHUP. If the
            classifier has known memes, those later calls pass `create_known=False`, so `partial(Classifier, ...)` fits.
        host, port: By default, 127.0.0.1 and 8000.
        unix_socket: A path to listen on. A port is then opened too only if `host` or `port` is given.
        token, moderator_token: As in `create_app`. Any host but loopback needs `token`, or else `no_auth`.
        upload_seconds: How long a client may take to send a request, or to take an answer.
        shutdown_seconds: If the accepted requests take longer than this to finish, the process exits with status 1.
    """
    tokens = Tokens(token, moderator_token)
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)  # Its warnings quote the body.
    limit_memory_pools()
    with ExitStack() as cleanup:
        listeners = [] if unix_socket is None else [cleanup.enter_context(bind_path(Path(unix_socket)))]
        if unix_socket is None or (host, port) != (None, None):
            address = "127.0.0.1" if host is None else host, 8000 if port is None else port
            listeners.append(cleanup.enter_context(bind_port(*address, may_be_public=token is not None or no_auth)))
        hangups: list[int] = []  # A signal's handler must take no lock, so this is not an event.
        if hasattr(signal, "SIGHUP"):  # It is caught before the first load, since by default it ends the process.
            previous = signal.signal(signal.SIGHUP, lambda number, _: hangups.append(number))
            cleanup.callback(signal.signal, signal.SIGHUP, previous)
        service = Service(load(), max_pending)
        config = uvicorn.Config(
            app_for(service, tokens),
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
        reload = load if service.model.classifier.known is None else partial(load, create_known=False)
        server = _Server(config, hangups, partial(service.reload, reload), deadline)
        # uvicorn raises SIGTERM again once it has shut down. With this handler in place, that is not a failure.
        signal.signal(signal.SIGTERM, server.handle_exit)
        server.run(listeners)
    if not server.started:
        raise HcedgeError("the server did not start")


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
        log.info("Ready on %s", " and ".join(address_of(server.sockets[0]) for server in self.servers))
        await super().main_loop()
        self._deadline.start()

    async def on_tick(self, counter: int) -> bool:
        if self._hangups and (self._reloading is None or self._reloading.done()):
            self._hangups.clear()
            self._reloading = asyncio.create_task(self._reload())
            self.server_state.tasks.add(self._reloading)  # uvicorn waits for these before it stops the app.
            self._reloading.add_done_callback(self.server_state.tasks.discard)
        return await super().on_tick(counter)
