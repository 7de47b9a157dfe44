"""Adding to a full replay buffer, a large one against a small one: `python benchmarks/buffer.py [ROUNDS]`.

The files go in the temporary folder, so set TMPDIR to time another disk.
"""

import random
import sys
import tempfile
import time
import uuid
from dataclasses import replace
from pathlib import Path

import numpy as np

from outrider.trace import NUM_TOP, Trace
from outrider_learning.config import Storage
from outrider_learning.log.base import MAX_BATCH, MAX_RECORD_BYTES
from outrider_learning.log.record import Record, encode
from outrider_learning.speed_ratio import Work, paired_ratio
from outrider_learning.storage.replay_buffer import ReplayBuffer
from outrider_services.tools.terminal import print_table

SMALL, LARGE = 20_000, 200_000
TENANTS = [f"tenant-{index:03}" for index in range(500)]
PROMPT_TOKENS, REPLY_TOKENS = 20, 10
ROUNDS = 30
FILL_BATCH = 10_000


def make_entries(count: int) -> list[tuple[Record, bytes]]:
    """They share one payload, which the buffer never looks into."""
    tokens = np.arange(PROMPT_TOKENS + REPLY_TOKENS, dtype=np.int32)
    top = np.ones((REPLY_TOKENS, NUM_TOP), np.int32)
    trace = Trace(tokens, top, -top.astype(np.float16), np.zeros(REPLY_TOKENS, np.uint8), 0.0, "base")
    records = [
        Record(uuid.uuid4().hex, time.time(), "target", random.choice(TENANTS), random.randbytes(16), trace)
        for _ in range(count)
    ]
    payload = encode(records[0], MAX_RECORD_BYTES)
    return [(record, payload) for record in records]


def find_limit(storage: Storage, num_records: int) -> int:
    """The limit under which that many records fit, from how many fit under a small one."""
    probe = ReplayBuffer(replace(storage, draft_fingerprint="probe", retention_bytes=8 << 20))
    probe.add(make_entries(FILL_BATCH))
    return num_records * (8 << 20) // probe.contents().records


def make_full(folder: Path, num_records: int) -> ReplayBuffer:
    storage = Storage(folder / str(num_records), "target", "draft")
    buffer = ReplayBuffer(replace(storage, retention_bytes=find_limit(storage, num_records)))
    num_added = 0
    while buffer.contents().records == num_added:
        num_added += len(buffer.add(make_entries(FILL_BATCH)))
    return buffer


def time_batch(buffer: ReplayBuffer) -> Work:
    entries, started = make_entries(MAX_BATCH), time.perf_counter()
    return Work(len(buffer.add(entries)), time.perf_counter() - started)


def main(rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        buffers = {size: make_full(Path(folder), size) for size in (SMALL, LARGE)}
        before = {size: buffer.contents().records for size, buffer in buffers.items()}
        times: dict[int, list[Work]] = {size: [] for size in buffers}
        for index in range(rounds):
            for size in sorted(buffers, reverse=index % 2 == 1):
                times[size].append(time_batch(buffers[size]))
        rows = []
        for size, buffer in buffers.items():
            after, seconds = buffer.contents(), sum(work.seconds for work in times[size])
            evicted = MAX_BATCH + (before[size] - after.records) / rounds
            cells = f"{after.size_bytes / 1e6:.0f}", f"{evicted:.0f}", f"{1000 * seconds / rounds:.0f}"
            rows.append([f"{after.records:,}", *cells])
    print_table(["records", "MB", f"evicted by {MAX_BATCH}", f"ms to add {MAX_BATCH}"], rows)
    ratio = paired_ratio(list(zip(times[SMALL], times[LARGE], strict=True)))
    assert ratio
    print(f"The large one takes {ratio.value:.2f} times as long (95% interval {ratio.low:.2f} to {ratio.high:.2f}).")


if __name__ == "__main__":
    main(max(2, int(sys.argv[1])) if sys.argv[1:] else ROUNDS)
