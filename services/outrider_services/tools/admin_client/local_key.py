"""How a command finds the admin key that a server on this machine has made for itself.

The system says which process listens at the URL, and that process's working directory links to its key. So a tunnel,
or whoever takes the port once the server has gone, gets nothing.
"""

import ipaddress
import os
import socket
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

KEY_LINK = "admin-key.link"
_MAX_KEY_BYTES = 1024


@dataclass(frozen=True)
class LocalKey:
    address: str  # the key may be sent only here, since a host name can resolve to several addresses
    secret: str = field(repr=False)


def find_local_key(host: str, port: int) -> LocalKey | None:
    wanted = _local_addresses(host)
    for process in psutil.process_iter() if wanted else ():
        with suppress(psutil.Error, OSError, ValueError):
            # On Linux, this path also works for a service with a /tmp of its own.
            link = Path(f"/proc/{process.pid}/cwd" if psutil.LINUX else process.cwd(), KEY_LINK)
            if link.is_symlink() and (address := next(_listening_addresses(process, wanted, port), None)):
                return LocalKey(address, read_key(link, process.uids().effective))
    return None


def read_key(path: Path, owner: int) -> str:
    """Another user's file is refused: they could have chosen the key, or be asking root for one that is not theirs."""
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        if os.fstat(file.fileno()).st_uid != owner:
            raise ValueError("it belongs to another user")
        key = (file.read(_MAX_KEY_BYTES) or b"").decode(errors="replace").strip()
    if not (key and key.isascii() and key.isprintable()):
        raise ValueError("it holds no key; delete it to get a new one")
    return key


def _local_addresses(host: str) -> set[str]:
    """Returns those of the host's addresses that belong to this machine."""
    try:
        found = {str(address[0]) for *_, address in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)}
        own = {entry.address for entries in psutil.net_if_addrs().values() for entry in entries} | {"0.0.0.0", "::"}
    except (OSError, UnicodeError):
        return set()
    return {address for address in found if address in own or ipaddress.ip_address(address).is_loopback}


def _listening_addresses(process: psutil.Process, wanted: set[str], port: int) -> Iterator[str]:
    for connection in process.net_connections("tcp"):
        if connection.status == psutil.CONN_LISTEN and connection.laddr and connection.laddr.port == port:
            if (bound := connection.laddr.ip) == "::":
                yield "::1"
            elif bound == "0.0.0.0" and any("." in address for address in wanted):
                yield "127.0.0.1"
            elif bound in wanted:
                yield bound
