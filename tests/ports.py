"""Ports for servers that start later, or that a test stops and starts again."""

import random
import socket
from contextlib import suppress

# Above Ray's worker ports, and below those that the kernel may give any program while the server is down.
_PORTS = range(20_000, 32_768)
_claims = []


def reserve_port():
    """The UDP port of the same number stays bound, which keeps other test processes from choosing it."""
    claim = socket.socket(type=socket.SOCK_DGRAM)
    for port in random.SystemRandom().sample(_PORTS, 100):
        with suppress(OSError):
            socket.create_server(("127.0.0.1", port)).close()
            claim.bind(("127.0.0.1", port))
            _claims.append(claim)
            return port
    claim.close()
    raise OSError(f"no free port in {_PORTS}")
