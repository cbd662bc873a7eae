"""Taking a port or a Unix socket. It is ours from then on, but refuses connections until the server listens on it."""

import ipaddress
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from hcedge.errors import HcedgeError


def bind_port(host: str, port: int, *, may_be_public: bool) -> socket.socket:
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


@contextmanager
def bind_path(path: Path) -> Iterator[socket.socket]:
    """Make a Unix socket that this user and its group may connect to, and remove it afterwards."""
    if not hasattr(socket, "AF_UNIX"):
        raise HcedgeError("this system has no Unix sockets")
    with socket.socket(socket.AF_UNIX) as listener, ExitStack() as cleanup:
        try:
            if _is_abandoned(path):
                path.unlink()
            listener.bind(str(path))
            cleanup.callback(path.unlink, missing_ok=True)
            path.chmod(0o660)
        except OSError as error:
            raise HcedgeError(f"cannot listen on {path}: {error}") from error
        yield listener


def _is_abandoned(path: Path) -> bool:
    """Whether a killed server left this socket. A live one rejects a datagram for its type, even while it warms up."""
    with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect(str(path))
        except ConnectionRefusedError:
            return path.is_socket()
    return False


def address_of(listener: socket.socket) -> str:
    if isinstance(name := listener.getsockname(), str):
        return f"unix:{name}"
    host, port = name[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
