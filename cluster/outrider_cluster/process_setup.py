"""Sets a process up: its imports, and the streams, signals, priority and proxy that its parent left it."""

import gc
import io
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

NORMAL_PRIORITY = {"RAY_worker_niceness": "0"}  # at Ray's default of 15, any other process starves the model


class _LossyFile(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data) or len(data)
        except OSError:
            return len(data)


@contextmanager
def importing_without_gc() -> Iterator[None]:
    """Pauses the garbage collector, and then hides from it all that exists. Modules live as long as the process."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def protect_standard_streams() -> None:
    """Makes stdout and stderr drop what cannot be written, as when a pipe or a terminal closes or a disk fills."""
    # Fill descriptors 0 to 2. A closed one would be reused by the next file or socket, which would get the output.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)
    for descriptor, name in (1, "stdout"), (2, "stderr"):
        if (stream := getattr(sys, name)) is getattr(sys, f"__{name}__"):
            file = io.BufferedWriter(_LossyFile(descriptor, "w", closefd=False))
            encoding = stream.encoding if stream else None
            setattr(sys, name, io.TextIOWrapper(file, encoding, errors="backslashreplace", line_buffering=True))


def on_stop_signals(action: Callable[[], object]) -> None:
    """Calls `action` on SIGINT, SIGTERM and SIGHUP.

    An ignored SIGHUP stays ignored, for nohup. An ignored SIGINT does not, since scripts start background jobs so.
    """
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: action())


def bypass_proxy_for_grpc() -> None:
    """Stops Serve's gRPC from reaching replicas through https_proxy or http_proxy. An empty grpc_proxy does that."""
    os.environ["grpc_proxy"] = ""  # noqa: SIM112 (gRPC reads only this spelling)
