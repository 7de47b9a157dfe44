"""The way from a target to its clients, at a GPU's pace: `python benchmarks/streams.py [STREAMS ...]`.

It starts a server on loopback whose engine is a stand-in, and streams chats from it over HTTP.
"""

import asyncio
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import psutil
from dummy_models import llama_config, write_checkpoint
from paced_engine import TOKENS_A_STEP

from outrider_services.tools.terminal import print_table

SETTLING_S, MEASURED_S = 1, 3
ADMIN_KEY = "the-benchmarks-admin-key"
CHAT = json.dumps({"messages": [{"role": "user", "content": "1"}], "stream": True})
REQUEST = f"POST /v1/chat/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {len(CHAT)}\r\n\r\n{CHAT}".encode()
ROLES = ("proxy", "gateway", "target")
COLUMNS = [
    *("Streams", "Tokens/s", "Chunks/s", "Median lag, ms", "99% lag, ms", "Slowest first token, s"),
    *(f"{role.title()}, {unit}" for unit in ("cores", "µs a chunk", "µs a token") for role in ROLES),
]


class Stream(asyncio.Protocol):
    """Only notes what arrives and when, since the client shares its cores with the server."""

    def __init__(self) -> None:
        self.pieces: list[tuple[float, bytes]] = []

    def data_received(self, data: bytes) -> None:
        self.pieces.append((time.monotonic(), data))

    def chunks(self, start: float, end: float) -> Iterator[list[float]]:
        """Yields, for each chunk that arrived between those times, how long after their steps its outputs did."""
        assert self.pieces[0][1].startswith(b"HTTP/1.1 200"), self.pieces[0][1]
        unread = b""
        for arrived, data in self.pieces:
            *events, unread = (unread + data).split(b"\n\n")
            for event in events if start <= arrived < end else ():
                yield [arrived - int(stamp) / 1e6 for stamp in re.search(rb'"content":"(.*?)"', event)[1].split()]


def _is_proxy(process: psutil.Process) -> bool:
    return process.name().startswith(("ray::Proxy", "ray::HAProxy", "haproxy"))


class Server:
    def __init__(self, url: httpx.URL, launcher: psutil.Process) -> None:
        self._url = url
        self._processes = {role: [psutil.Process(replica["pid"])] for role, replica in self._replicas().items()}
        self._processes["proxy"] = [each for each in launcher.children(True) if _is_proxy(each)]

    async def measure(self, count: int) -> list[float]:
        """Returns a row of COLUMNS, for a time when all `count` streams are running."""
        loop = asyncio.get_running_loop()
        connections = [await loop.create_connection(Stream, self._url.host, self._url.port) for _ in range(count)]
        await asyncio.sleep(SETTLING_S)  # as for clients that keep their connections open
        asked = time.monotonic()
        for transport, _ in connections:
            transport.write(REQUEST)
        streams = [stream for _, stream in connections]
        while not all(stream.pieces for stream in streams):
            await asyncio.sleep(0.01)
        slowest_start = time.monotonic() - asked
        await asyncio.sleep(SETTLING_S)
        start, before = time.monotonic(), self._cpu_seconds()
        await asyncio.sleep(MEASURED_S)
        end, used = time.monotonic(), self._cpu_seconds() - before
        for transport, _ in connections:
            transport.abort()
        while (await asyncio.to_thread(self._replicas))["gateway"]["requests"]:
            await asyncio.sleep(0.2)

        chunks = [chunk for stream in streams for chunk in stream.chunks(start, end)]
        lags = np.concatenate(chunks)
        tokens, seconds = len(lags) * TOKENS_A_STEP, end - start
        return [
            *(count, tokens / seconds, len(chunks) / seconds, *np.percentile(lags, [50, 99]) * 1e3, slowest_start),
            *(*used / seconds, *used / len(chunks) * 1e6, *used / tokens * 1e6),
        ]

    def _cpu_seconds(self) -> np.ndarray:
        return np.array([sum(sum(each.cpu_times()[:2]) for each in self._processes[role]) for role in ROLES])

    def _replicas(self) -> dict[str, dict[str, Any]]:
        headers = {"Authorization": f"Bearer {ADMIN_KEY}"}
        status = httpx.get(self._url.join("/admin/status"), headers=headers, timeout=60, trust_env=False).json()
        return {replica["role"]: replica for replica in status["replicas"]}


@contextmanager
def paced_server(max_requests: int) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (template := folder / "chat.jinja").write_text("{{ messages[-1].content }}")
        options = {
            "target": write_checkpoint(folder / "model", llama_config(256, 64, 64, 1, 2, 2)),
            "draft": "none",
            "chat-template": template,
            "state-dir": folder / "state",
            "port": 0,
            "threads": 1,
            "kv-cache-gb": 0.05,
            "max-requests": max_requests,
            "admin-key": ADMIN_KEY,
        }
        command = [sys.executable, str(Path(__file__).with_name("paced_server.py")), "serve"]
        command += [f"--{option}={value}" for option, value in options.items()]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as launcher:
            try:
                ready = next(filter(None, (re.search(r"ready at (\S+)/v1", line) for line in launcher.stdout)))
                yield Server(httpx.URL(ready[1]), psutil.Process(launcher.pid))
            finally:
                launcher.terminate()


def main(counts: list[int]) -> None:
    with paced_server(max(counts)) as server:
        rows = [asyncio.run(server.measure(count)) for count in counts]
    print_table(COLUMNS, [[f"{value:,.0f}" if value >= 10 else f"{value:.2g}" for value in row] for row in rows])


if __name__ == "__main__":
    main([int(count) for count in sys.argv[1:]] or [1, 32, 64, 128, 256])
